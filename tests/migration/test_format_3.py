"""A state of today's format goes on with the rows that it gave when it was stored."""

import json

import pytest

from . import pipes
from .write_states_3 import rows_after

CASES = [*map(json.loads, (pipes.STORED / "loader_format_3.jsonl").read_text().splitlines())]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["pipe"])
def test_the_next_rows(case):
    assert rows_after(case["pipe"], case["state"]) == case["next"]

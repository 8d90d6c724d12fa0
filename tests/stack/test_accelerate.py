import json
from pathlib import Path

import pytest
import torch
from accelerate import skip_first_batches

import datapipes_ext as dx

from ..loader.test_distributed import torchrun


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sized", [True, False])
def test_skip_first_batches(workers, sized):
    pipe = dx.as_datapipe(range(20)).sample_batches(3, shuffle=True)
    saving, resumed = (
        dx.Loader(pipe if sized else pipe.filter(bool), num_workers=workers) for _ in "ab"
    )
    epochs = [list(saving) for _ in range(3)]
    resumed.set_epoch(1)
    skipping, generator = skip_first_batches(resumed, 2), torch.get_rng_state()
    assert not sized or len(skipping) == 5
    assert [list(skipping), list(resumed)] == [epochs[1][2:], epochs[2]]
    assert torch.equal(generator, torch.get_rng_state())
    # A state that was loaded as well must not make it skip twice.
    resumed.load_state_dict(resumed.state_dict() | {"epoch": 1, "position": 2})
    assert list(skip_first_batches(resumed, 2)) == epochs[1][2:]


def test_two_ranks(tmp_path):
    result = torchrun(Path(__file__).with_name("accelerate_rank.py"), tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for name in ("Loader", "planner for one rank", "dispatched shuffle"):
        assert sorted(first[name] + second[name]) == list(range(24))
    # The recipe with a schedule uses all of it, and both ranks take each step together.
    assert first["weights"] == second["weights"] and first["rates"] == second["rates"]
    assert first["rates"] == pytest.approx([1e-3, 0.75e-3, 0.5e-3, 0.25e-3])
    for report in (first, second):
        assert report["skipped"] == report["Loader"][3:]
        for name in ("planner", "pipe", "shuffle", "pipe in workers"):
            assert "accelerator.prepare" in report[name]

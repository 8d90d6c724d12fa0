import re
import shutil

import pytest
import torch

from .loader.test_distributed import torchrun
from .test_examples import EXAMPLES, assert_learns


def pretrain(folder, *arguments, ranks):
    """The last checkpoint, and what rank 0 printed."""
    result = torchrun(EXAMPLES / "distributed.py", folder, "--steps=20", *arguments, ranks=ranks)
    assert (result.returncode != 0) == ("--crash-at=12" in arguments), result.stderr
    return torch.load(folder / "checkpoint.pt"), result


def test_pretraining_is_killed_on_two_ranks_and_goes_on_with_one(tmp_path):
    broken, reweighed = tmp_path / "broken", tmp_path / "reweighed"
    whole, result = pretrain(tmp_path / "whole", ranks=2)
    assert_learns(result)
    assert pretrain(broken, "--crash-at=12", ranks=2)[0]["step"] == 10
    shutil.copytree(broken, reweighed)
    # The steps have the same rows, so only the order of the sums differs.
    resumed, _ = pretrain(broken, ranks=1)
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=1e-4)

    def passes(result):
        used = re.search(r"step 20 .* code (\S+)%  prose (\S+)%", result.stdout)
        return float(used[1]), float(used[2])

    code, prose = passes(pretrain(reweighed, "--weights", "1", "3", ranks=1)[1])
    assert code / passes(result)[0] == pytest.approx(4 / 6, rel=0.05)
    assert prose / passes(result)[1] == pytest.approx(4 / 2, rel=0.05)

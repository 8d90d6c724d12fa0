"""Real ranks, under torchrun with gloo on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def torchrun(script, *arguments, ranks=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", script, *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = torchrun(Path(__file__).with_name("rank.py"), folder)
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def rows_of(batches):
    return sorted(row for batch in batches for row in batch)


def test_ranks_share_rows_and_leak_nothing(reports):
    first, second = reports
    for name, batches in first["batches"].items():
        assert len(batches) == len(second["batches"][name])
        assert rows_of(batches + second["batches"][name]) == list(range(25))
    assert rows_of(first["own group"]) == rows_of(second["own group"]) == list(range(25))
    before, after = first["descriptors"]
    assert after <= before + 8


def test_ranks_that_disagree_raise(reports):
    first, second = (report["faults"] for report in reports)
    for name in first:
        for errors in zip(first[name], second[name], strict=True):
            assert "different orders" in "".join(errors), name


def test_ranks_that_agree_do_not(reports):
    for report in reports:
        assert {name: errors for name, errors in report["innocent"].items() if any(errors)} == {}

"""One rank of test_distributed.py."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader

import datapipes_ext as dx

dist.init_process_group("gloo")
pipe = dx.as_datapipe(range(25)).sample_batches(5, shuffle=True)
loaders = {
    "Loader": dx.Loader(pipe, num_workers=2),
    "DataLoader": DataLoader(pipe, None),
    "DataLoader with workers": DataLoader(pipe, None, num_workers=2),
    "batch_sampler": DataLoader(
        range(25), batch_sampler=dx.BatchPlanner(range(25), 5), collate_fn=list
    ),
}
report = {"batches": {name: list(loader) for name, loader in loaders.items()}, "descriptors": []}
for epochs in (2, 20):
    for _ in range(epochs):
        list(loaders["Loader"])
    report["descriptors"].append(len(os.listdir("/dev/fd")))
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(report))
dist.destroy_process_group()

"""Pre-train on two corpora with DDP, and pick up after a crash on any number of ranks.

Usage: torchrun --standalone --nproc-per-node 2 examples/distributed.py FOLDER

The first run tokenizes raw text from Parquet, and writes each corpus to FOLDER once. Stop it at
any time, and run it again, on other ranks or with other --weights if you like. It goes on from
its last checkpoint, and no row of a corpus comes again before the rest of that corpus has.
"""

import argparse
import contextlib
import os
import signal
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import datapipes_ext as dx

END = 256  # each byte is a token, and this one ends a document
LENGTH, ROWS = 64, 4  # of a micro-batch
MICRO_BATCHES = 4  # in a step, over all ranks
SAVE_EVERY = 5


def raw_text():
    """Python's own source and its language reference, in paragraphs."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:20]
    code = [path.read_text(encoding="utf-8", errors="replace") for path in sources]
    return {
        "code": "\n\n".join(code).split("\n\n"),
        "prose": "".join(topics.values()).split("\n\n"),
    }


def tokenize(batch):
    return {"input_ids": [[*text.encode(), END] for text in batch["text"]]}


def prepare(folder):
    """Tokenize each corpus in workers. A table that exists is whole, even after a crash."""
    for name, paragraphs in raw_text().items():
        raw, stored = folder / f"{name}.parquet", folder / f"{name}.arrow"
        if not stored.exists():
            pq.write_table(pa.table({"text": paragraphs}), raw, row_group_size=500)
            pipe = dx.read_parquet(raw, 256).map(tokenize).pack_nested(dtype=torch.int16)
            # This rank reads alone, so it must get all of the rows.
            table = dx.Table.write(dx.Loader(pipe, num_workers=2, distributed=False), stored)
            print(f"{name}: {len(table):,} documents, {table.lengths('input_ids').sum():,} tokens")


def make_loader(folder, weights, steps, model, device):
    tables = {name: dx.Table.open(folder / f"{name}.arrow") for name in weights}
    rows = {
        name: table.pack_sequences(LENGTH, overflow="wrap", shuffle=True)
        for name, table in tables.items()
    }
    # All rows have as many tokens, so the weights are shares of the tokens.
    mixed = dx.mix(rows, weights, stop="never")
    batches = mixed.batch(ROWS).join_sequences(model=model, attention="mask")
    pipe = batches.batch(max(MICRO_BATCHES // dist.get_world_size(), 1)).header(steps)
    return dx.Loader(pipe, num_workers=1, device=device)


class Model(nn.Module):
    """One layer of attention, which the mask keeps within each document."""

    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(END + 1, width), nn.Embedding(LENGTH, width)
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.predict = nn.Linear(width, END + 1)

    def forward(self, input_ids, position_ids, attention_mask, **_):
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        parts = self.attend(hidden)[:, None].chunk(3, -1)
        return self.predict(hidden + F.scaled_dot_product_attention(*parts, attention_mask)[:, 0])


def accumulate(model, micro_batches):
    """Add the gradient of the mean loss over all label tokens of the step, on all ranks."""
    count = sum((batch["labels"][:, 1:] != -100).sum() for batch in micro_batches)
    dist.all_reduce(count)
    mean = 0
    for batch in micro_batches:
        with contextlib.nullcontext() if batch is micro_batches[-1] else model.no_sync():
            logits = model(**batch)[:, :-1]
            loss = F.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="sum") / count
            (loss * dist.get_world_size()).backward()  # DDP divides by the number of ranks
        mean += loss.detach()
    dist.all_reduce(mean)
    return mean


def save(checkpoint, path):
    # A crash in the middle of writing must not destroy the last checkpoint.
    torch.save(checkpoint, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def main(folder, weights, steps, crash_at):
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")
    if dist.get_rank() == 0:
        prepare(folder)
    dist.barrier()

    torch.manual_seed(0)
    model = Model().to(device)
    loader = make_loader(folder, weights, steps, model, device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, step = folder / "checkpoint.pt", 0
    if path.exists():
        checkpoint = torch.load(path, "cpu")
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    parallel = nn.parallel.DistributedDataParallel(model)

    for micro_batches in loader if step < steps else ():
        optimizer.zero_grad()
        loss = accumulate(parallel, micro_batches)
        optimizer.step()
        step += 1
        # The state of rank 0 serves all ranks, however many there are next time.
        if dist.get_rank() == 0 and (step % SAVE_EVERY == 0 or step == steps):
            save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, path)
            used = "  ".join(f"{name} {passes:.3%}" for name, passes in loader.passes.items())
            print(f"step {step}  loss {loss:.4f}  {used}", flush=True)
        if step == crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to keep the corpora and the checkpoint")
    parser.add_argument("--weights", type=float, nargs=2, default=[3, 1], metavar=("CODE", "PROSE"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--crash-at", type=int, help="kill the process after this step")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    weights = dict(zip(["code", "prose"], arguments.weights, strict=True))
    main(arguments.folder, weights, arguments.steps, arguments.crash_at)

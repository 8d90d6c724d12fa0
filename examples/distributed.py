"""Train with DDP, and pick up from the last checkpoint after a crash, to the same weights.

Usage: torchrun --standalone --nproc-per-node 2 examples/distributed.py FOLDER

Stop it at any time, and run the same command again.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from corpus import load_documents, number_values
from torch import nn

import datapipes_ext as dx

EPOCHS = 2
SAVE_EVERY = 5


def build_table():
    documents = load_documents()[:20]
    words, tags = number_values(documents, "words"), number_values(documents, "tags")
    rows = [
        {"words": [words[word] for word in line], "tags": [tags[tag] for tag in line_tags]}
        for document in documents
        for line, line_tags in zip(document["words"], document["tags"], strict=True)
    ]
    return dx.Table.from_rows(rows), len(words), len(tags)


def save(checkpoint, path):
    # A crash in the middle of writing must not destroy the last checkpoint.
    torch.save(checkpoint, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def main(folder, crash_at):
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")
    table, words, tags = build_table()
    pipe = table.sample_batches(max_cells=256, by="words", shuffle=True)
    loader = dx.Loader(pipe, num_workers=1, device=device, on_device=dx.PadNested({"tags": -100}))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(words, 16), nn.Linear(16, tags)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, step = folder / "checkpoint.pt", 0
    if path.exists():
        checkpoint = torch.load(path, "cpu")
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            loss = nn.functional.cross_entropy(parallel(batch["words"]).mT, batch["tags"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            # All ranks take the same steps, so the state of rank 0 serves them all.
            if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                save(
                    {name: part.state_dict() for name, part in parts.items()} | {"step": step}, path
                )
                print(f"epoch {epoch + 1}/{EPOCHS}  step {step}  loss {loss:.4f}", flush=True)
            if step == crash_at:
                os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 0:
        save(model.state_dict(), folder / "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to keep the checkpoint")
    parser.add_argument("--crash-at", type=int, help="kill the process after this step")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    main(arguments.folder, arguments.crash_at)

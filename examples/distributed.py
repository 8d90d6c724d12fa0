"""Train with DDP on a packed mix of two corpora, and pick up after a crash on any number of ranks.

Usage: torchrun --standalone --nproc-per-node 2 examples/distributed.py FOLDER

Stop it at any time, and run the same command again. On as many ranks as before it ends with the
weights of an unbroken run. On any other number it still reads every line that the epoch owes.
"""

import argparse
import collections
import json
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


def build_corpus():
    """Lines of code, of which the long ones are drawn as often as the many short ones."""
    documents = load_documents()[:20]
    words = number_values(documents, "words")
    lines = [[words[word] for word in line] for document in documents for line in document["words"]]
    table = dx.Table.from_arrow({"input_ids": lines, "line": range(len(lines))})
    is_long = torch.tensor([len(line) > 6 for line in lines])
    return dx.mix([table.take(is_long), table.take(~is_long)], weights=[1, 1]), len(words)


def save(checkpoint, path):
    # A crash in the middle of writing must not destroy the last checkpoint.
    torch.save(checkpoint, path.with_suffix(".partial"))
    path.with_suffix(".partial").replace(path)


def report(folder, corpus):
    """Compare the lines that all runs and ranks have logged with those of the corpus."""
    logs = [(int(path.name.split("-")[0]), path) for path in folder.glob("*.jsonl")]
    read = collections.defaultdict(collections.Counter)
    for start, path in logs:
        # The next run took the steps after its checkpoint again.
        end = min((other for other, _ in logs if other > start), default=float("inf"))
        for epoch, step, lines in map(json.loads, path.read_text().splitlines()):
            read[epoch].update(lines if step <= end else ())
    planned = collections.Counter(corpus["line"].tolist())
    for epoch, lines in sorted(read.items()):
        lost, repeated = (planned - lines).total(), (lines - planned).total()
        print(f"epoch {epoch + 1}: {lines.total()} lines read, {lost} lost, {repeated} repeated")


def main(folder, even, crash_at):
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
    dist.init_process_group("nccl" if on_gpus else "gloo")
    corpus, words = build_corpus()
    pipe = corpus.pack_sequences(64, 4, overflow="truncate", shuffle=True)
    pipe = pipe.join_sequences(attention="positions", extra=["line"])
    loader = dx.Loader(pipe, num_workers=1, even=even, device=device)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(words, 16), nn.Linear(16, words)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    path, step = folder / "checkpoint.pt", 0
    if path.exists():
        checkpoint = torch.load(path, "cpu")
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    parallel = nn.parallel.DistributedDataParallel(model)
    if dist.get_rank() == 0:
        for stale in folder.glob(f"{step}-*.jsonl"):  # of a run that saved nothing
            stale.unlink()
    dist.barrier()
    log = (folder / f"{step}-{dist.get_rank()}.jsonl").open("w", buffering=1)

    for epoch in range(loader.epoch, EPOCHS):
        # With even=False some ranks have a step fewer, and join() stands in for them.
        with parallel.join(enable=even is False):
            for batch in loader:
                logits = parallel(batch["input_ids"][:, :-1])
                loss = nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                print(json.dumps([epoch, step, batch["line"].values.tolist()]), file=log)
                # The state of rank 0 serves all ranks, however many there are next time.
                if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
                    states = {name: part.state_dict() for name, part in parts.items()}
                    save(states | {"step": step}, path)
                    print(f"epoch {epoch + 1}/{EPOCHS}  step {step}  loss {loss:.4f}", flush=True)
                if step == crash_at:
                    os.kill(os.getpid(), signal.SIGKILL)
        steps = torch.tensor(step, device=device)
        dist.all_reduce(steps, dist.ReduceOp.MAX)
        step = int(steps)
    if dist.get_rank() == 0:
        save(model.state_dict(), folder / "weights.pt")
        report(folder, corpus)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to keep the checkpoint and the logs")
    parser.add_argument("--uneven", action="store_true", help="let the ranks take unequal steps")
    parser.add_argument("--crash-at", type=int, help="kill the process after this step")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    main(arguments.folder, False if arguments.uneven else None, arguments.crash_at)

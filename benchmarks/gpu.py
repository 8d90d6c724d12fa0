"""Transfers and padding on CUDA.

`make gpu` runs this as a program, which writes its table into docs/benchmarks-gpu.md.
"""

import itertools
import platform
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import triton
from tensordict import TensorDict

import datapipes_ext as dx

from .harness import ROUNDS, Case, Figure, Peer, Result, duration

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks-gpu.md"
MARKER = "<!-- The rest of this page is written by `make gpu`. -->"
LAUNCHES = 20
STEPS = 50
SIDE = 4096  # of the square matrices that stand for a batch and a model
# The longest row on each axis of a batch, its dense axes and dtype, and the target against a copy.
SHAPES = [
    ((64, 2048), (), torch.int64, None),
    ((32768, 1021), (), torch.float32, 0.8),
    ((65536, 2021), (), torch.uint8, 0.8),
    ((262144, 20), (), torch.int64, 0.8),
    ((8192, 40, 100), (), torch.int64, 0.8),
    ((4096, 509), (25,), torch.float32, 0.8),
    ((256, 1024), (256,), torch.bfloat16, 0.8),
]


def ragged_batch(sizes, dense, dtype):
    """Rows of random lengths, so that about half of each ragged axis is padding."""
    count, offsets = sizes[0], []
    for longest in sizes[1:]:
        lengths = torch.randint(0, longest, (count,))
        lengths[0] = longest
        offsets.append(torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]))
        count = int(offsets[-1][-1])
    return dx.Ragged(torch.randint(0, 256, (count, *dense), dtype=torch.uint8).to(dtype), offsets)


def one_by_one(batch):
    return {key: tensor.to("cuda", non_blocking=True) for key, tensor in batch.items()}


def wall_seconds(run):
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def device_and_host_seconds(run):
    """Time launches that queue up behind a pause, so that the GPU never waits for the host."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(40_000_000)
    start.record()
    began = time.perf_counter()
    for _ in range(LAUNCHES):
        run()
    host = time.perf_counter() - began
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / LAUNCHES, host / LAUNCHES


def kernel_rows(name, ragged, target):
    ours = partial(dx.PadNested(), ragged)
    padded = ours()
    torch.testing.assert_close(padded.cpu(), dx.pad_nested(ragged.cpu()), rtol=0, atol=0)
    peers = [Peer("a copy of the result", padded.clone, target)]
    if len(ragged.offsets) == 1:
        peers.append(Peer("to_padded_tensor", partial(ragged.to_nested().to_padded_tensor, 0), 1))
        torch.testing.assert_close(peers[-1].run(), padded, rtol=0, atol=0)
    runs = [ours, *(peer.run for peer in peers)]
    rounds = [[*map(device_and_host_seconds, runs)] for _ in range(ROUNDS)]
    (device, host), *others = (
        [*map(statistics.median, zip(*times, strict=True))] for times in zip(*rounds, strict=True)
    )
    for peer, (theirs, _) in zip(peers, others, strict=True):
        yield Result(f"GPU time, {name}", peer.name, device, theirs, theirs / device, peer.target)
    if target is None:  # a batch so small that the host is what a user waits for
        theirs = others[-1][1]
        yield Result(f"host time, {name}", peers[-1].name, host, theirs, theirs / host, None)


def hidden_share(batch, waits):
    """How much of the time of plain copies the look-ahead saves, in each of several rounds."""
    weight, resident = torch.rand(SIDE, SIDE, device="cuda"), batch.cuda()

    def train(batches):
        for data in batches:
            loss = (weight @ data @ weight @ weight @ weight).sum()
            if waits:
                loss.item()

    pipe = dx.as_datapipe([batch] * STEPS).to_device("cuda")
    runs = [
        lambda: train([resident] * STEPS),
        lambda: train(batch.to("cuda", non_blocking=True) for _ in range(STEPS)),
        lambda: train(pipe),
    ]
    _warm_up, *rounds = ([*map(wall_seconds, runs)] for _ in range(4))
    shares = sorted((serial - ours) / (serial - compute) for compute, serial, ours in rounds)
    kind = "pinned" if batch.is_pinned() else "pageable"
    step = duration(rounds[0][0] / STEPS) + " step" + " that ends in item()" * waits
    share = statistics.median(shares)
    value = f"{share:.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
    return Figure(f"64 MB, {kind}, hidden behind a {step}", value, "95%", share >= 0.95)


def small_tensors(name, shapes, move, target):
    """Move batches in turn. `shapes` has the shapes of the tensors of each."""
    batches = [{f"f{at}": torch.rand(shape) for at, shape in enumerate(each)} for each in shapes]

    def in_turn(function):
        return map(function, itertools.cycle(batches)).__next__

    peers = [Peer("Tensor.to for each", in_turn(one_by_one), target)]
    if len(batches[0]) == 100 and target:

        def consolidated(batch):
            return TensorDict(batch).consolidate().to("cuda", non_blocking=True)

        peers.append(Peer("TensorDict, consolidated", in_turn(consolidated), 1))
    return Case(name, in_turn(move), peers, lambda batch: dict(batch.items()))


def cases():
    torch.manual_seed(0)
    move, pad = dx.ToDevice("cuda", non_blocking=True), dx.PadNested()
    for count, target in (3, None), (100, 3), (1000, 3):
        yield small_tensors(f"{count:,} tensors of 2 KB", [[(64, 8)] * count], move, target)
    lengths = torch.randint(1, 900, (40, 100)).tolist()
    yield small_tensors("100 tensors of new lengths in each batch", lengths, move, 3)
    widths = [[(64, 1 + at) for at in range(100)]]
    yield small_tensors("100 tensors, each of another width", widths, move, None)

    large = torch.rand(4 * SIDE * SIDE).pin_memory()
    peer = Peer("Tensor.to", partial(large.to, "cuda", non_blocking=True), 0.9)
    yield Case("one pinned tensor of 256 MB", partial(move, large), [peer])

    for waits in (False, True):
        batch = torch.rand(SIDE, SIDE)
        yield from (hidden_share(given, waits) for given in (batch.pin_memory(), batch))

    for sizes, dense, dtype, target in SHAPES:
        host = ragged_batch(sizes, dense, dtype)
        name = f"{str(dtype).removeprefix('torch.')} {(*sizes, *dense)}"
        peer = Peer("padding, then moving", lambda host=host: move(pad(host)), target and 2)
        yield Case(f"moving, then padding, {name}", lambda host=host: pad(move(host)), [peer])
        yield from kernel_rows(name, move(host), target)


def publish():
    from .__main__ import run

    torch.set_num_threads(1)
    lines = []
    for line in run(["gpu"]):
        print(line, flush=True)
        lines.append(line)
    versions = (
        f"{torch.cuda.get_device_name()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton.__version__}."
    )
    introduction = PAGE.read_text().partition(MARKER)[0]
    PAGE.write_text("\n".join([introduction + MARKER, "", versions, *lines, ""]))


if __name__ == "__main__":
    publish()

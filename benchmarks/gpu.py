"""Transfers and padding on CUDA."""

import time
from functools import partial

import torch

import datapipes_ext as dx

from .harness import Case, Figure, Peer, optional


def ragged_batch(rows, longest, dense=()):
    """About a quarter of its cells are real."""
    lengths = torch.randint(0, longest // 2, (rows,), generator=torch.Generator().manual_seed(0))
    lengths[0] = longest
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return dx.Ragged(torch.rand(int(offsets[-1]), *dense), [offsets])


def one_by_one(batch):
    return {key: tensor.to("cuda", non_blocking=True) for key, tensor in batch.items()}


def seconds(run):
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def hidden_share():
    batch, weight = torch.rand(16 << 20).pin_memory(), torch.rand(4096, 4096, device="cuda")

    def train(batches):
        for data in batches:
            (weight @ data.view(4096, 4096) @ weight).sum()

    resident = batch.cuda()
    compute = seconds(lambda: train([resident] * 200))
    copies = seconds(lambda: [batch.to("cuda", non_blocking=True).device for _ in range(200)])
    both = seconds(lambda: train(dx.as_datapipe([batch] * 200).to_device("cuda")))
    return 1 - (both - compute) / copies, compute > copies


def cases():
    tensordict, move = optional("tensordict"), dx.ToDevice("cuda", non_blocking=True)
    for count in (100, 1000):
        batch = {f"f{index}": torch.rand(64, 8) for index in range(count)}
        pinned = {key: tensor.pin_memory() for key, tensor in batch.items()}
        peers = [
            Peer(
                "pinning and copying each",
                lambda b=batch: one_by_one({k: t.pin_memory() for k, t in b.items()}),
            ),
            Peer("copying each, already pinned", partial(one_by_one, pinned), 3),
        ]
        if tensordict:
            theirs = tensordict.TensorDict(batch)
            peers.append(
                Peer(
                    "TensorDict", lambda t=theirs: t.consolidate().to("cuda", non_blocking=True), 1
                )
            )
        yield Case(
            f"{count:,} small tensors", partial(move, batch), peers, lambda b: dict(b.items())
        )

    large = torch.rand(64 << 20).pin_memory()
    peer = Peer("pinned copy", partial(large.to, "cuda", non_blocking=True), 0.9)
    yield Case("one tensor of 256 MB", partial(move, large), [peer])

    share, step_is_longer = hidden_share()
    name = "transfer hidden behind a step" + " (shorter than the copy)" * (not step_is_longer)
    yield Figure(name, f"{share:.0%}", "95%", share >= 0.95)

    pad = dx.PadNested()
    for rows, longest, dense in ((1024, 512, ()), (4096, 1024, ()), (256, 1024, (256,))):
        host = ragged_batch(rows, longest, dense)
        name = f"shape {host.shape}"
        peer = Peer("padding on the host", lambda host=host: move(pad(host)), 2)
        yield Case(f"packed host batch to {name}", lambda host=host: pad(move(host)), [peer])
        resident = move(host)
        padded = pad(resident)
        if padded.nbytes >= 16 << 20:
            peers = [
                Peer("device copy", padded.clone, 0.7),
                Peer(
                    "jagged to_padded_tensor", partial(resident.to_nested().to_padded_tensor, 0), 1
                ),
            ]
            yield Case(f"the kernel, {name}", partial(pad, resident), peers)

"""Slices, reductions and joins of `Ragged` rows."""

from functools import partial

import numpy as np
import torch

import datapipes_ext as dx

from .harness import Case, Peer, optional

ak = optional("awkward")

# Ours, Awkward's and, where they have one, that of torch's jagged tensors.
OPERATIONS = {
    "r[:, 1:]": (lambda r: r[:, 1:], lambda a: a[:, 1:], None),
    "r[:, -5:]": (lambda r: r[:, -5:], lambda a: a[:, -5:], None),
    "r[:, -1]": (lambda r: r[:, -1], lambda a: a[:, -1], None),
    "r[r > 3]": (lambda r: r[r > 3], lambda a: a[a > 3], None),
    "sum": (dx.Ragged.sum, lambda a: ak.sum(a, axis=1), lambda j: j.sum(1)),
    "mean": (dx.Ragged.mean, lambda a: ak.mean(a, axis=1), lambda j: j.mean(1, keepdim=True)),
    "max": (dx.Ragged.max, lambda a: ak.max(a, axis=1), lambda j: j.amax(1)),
    "cat row by row": (
        lambda r: dx.Ragged.cat([r, r], dim=1),
        lambda a: ak.concatenate([a, a], axis=1),
        None,
    ),
}


def last_five(values, offsets):
    lengths = np.diff(offsets).clip(max=5)
    ends = lengths.cumsum()
    kept = values[np.arange(ends[-1]) + np.repeat(offsets[1:] - ends, lengths)]
    return torch.from_numpy(kept), torch.from_numpy(lengths)


# NumPy by hand, from the values and the offsets. `reduceat` is wrong for empty rows.
BY_HAND = {
    "r[:, -5:]": last_five,
    "r[:, -1]": lambda v, o: v[o[1:] - 1],
    "sum": lambda v, o: np.add.reduceat(v, o[:-1]),
    "mean": lambda v, o: np.add.reduceat(v, o[:-1]) / np.diff(o),
    "max": lambda v, o: np.maximum.reduceat(v, o[:-1]),
}


def make(rows, longest):
    """Small whole numbers, whose sums are the same in any order."""
    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *random.integers(1, longest + 1, rows)])
    values = random.integers(0, 8, offsets[-1]).astype(np.float32)
    return dx.Ragged(torch.from_numpy(values), torch.from_numpy(offsets))


def as_awkward(ragged):
    values = ak.contents.NumpyArray(ragged.values.numpy())
    return ak.Array(ak.contents.ListOffsetArray(ak.index.Index(ragged.offsets[0].numpy()), values))


def comparable(result):
    if isinstance(result, dx.Ragged):
        return result.values, result.lengths()
    if isinstance(result, tuple):
        return result
    if isinstance(result, torch.Tensor | np.ndarray):
        return torch.as_tensor(result).flatten().float()
    values = torch.from_numpy(ak.to_numpy(ak.flatten(result, None))).float()
    return values if result.ndim == 1 else (values, torch.from_numpy(ak.to_numpy(ak.num(result))))


def cases():
    for rows, longest, target in ((1000, 40, 2), (1000, 400, 2), (1_000_000, 40, 1)):
        ragged, small = make(rows, longest), target == 2
        for name, (ours, awkward, jagged) in OPERATIONS.items():
            peers = [ak and Peer("Awkward", partial(awkward, as_awkward(ragged)), target)]
            if jagged and small:  # on a million rows, a call takes seconds
                peers.append(Peer("jagged tensors", partial(jagged, ragged.to_nested()), target))
            if name in BY_HAND:
                arrays = ragged.values.numpy(), ragged.offsets[0].numpy()
                goal = 1.5 if name == "mean" and (rows, longest) == (1000, 40) else None
                peers.append(Peer("NumPy by hand", partial(BY_HAND[name], *arrays), goal))
            title = f"{name}, {rows:,} rows of 1-{longest}"
            yield Case(title, partial(ours, ragged), peers, comparable, rounds=5 if small else 3)
    for dtype in (torch.int64, torch.bool):
        ragged = ragged.to(dtype)
        peer = ak and Peer("Awkward", partial(ak.sum, as_awkward(ragged), axis=1), 1)
        title = f"sum of {dtype}, 1,000,000 rows of 1-40"
        yield Case(title, ragged.sum, [peer], comparable, rounds=3)
    ragged = make(1000, 40)
    vectors = ragged.with_values(ragged.values[:, None].repeat(1, 64))
    for name in ("sum", "max"):
        ours, _, jagged = OPERATIONS[name]
        peer = Peer("jagged tensors", partial(jagged, vectors.to_nested()), 2)
        yield Case(f"{name}, 1,000 rows of 1-40 vectors of 64", partial(ours, vectors), [peer])

"""The old seeds, which decide the rows wherever a shuffle, a filter or a source draws on them."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from ...batching.orders import Shuffler
from ..model.seeds import seeded
from ..model.step import Pass

T = TypeVar("T")
_WORDS = 624  # in the state of a Mersenne twister


def seed_from(*seeds: int) -> int:
    return int(Shuffler(*seeds).words(1)[0])


def shuffle_seed(pass_: Pass, number: int) -> int:
    """As torch draws a seed for each random pipe in turn."""
    generator = torch.Generator().manual_seed(seed_from(pass_.seed, pass_.number))
    draw = torch.empty((), dtype=torch.int64, device="cpu")
    for _ in range(number + 1):
        draw.random_(generator=generator)
    return int(draw)


def under_seed(seed: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with the global generators seeded, and then put them back."""

    def call() -> T:
        set_seed(seed)
        return function(*arguments)

    return seeded(0, call)


def set_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.default_generator.manual_seed(random.getrandbits(63))


def set_state_for_step(pass_: Pass, rank: int, step: int) -> None:
    """Format 2 filled the generators with random words for each batch, rather than seed them."""
    shuffler = Shuffler(pass_.seed, pass_.number, rank)
    shuffler._bits.advance(step * (_WORDS + 1))
    words = shuffler.words(_WORDS + 1)
    of_python, of_numpy = words[:_WORDS].view(np.uint32).reshape(2, _WORDS)
    random.setstate((3, (*of_python.tolist(), _WORDS), None))
    np.random.set_state(("MT19937", of_numpy, _WORDS, 0, 0.0))
    torch.default_generator.manual_seed(int.from_bytes(words[-1:].tobytes()))

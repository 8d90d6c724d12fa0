"""Writes states of format 3, each with the rows that it owes. It must run on release 0.3.0.

With that release installed: python -m tests.migration.write_states_3 > states.jsonl
"""

import functools
import json
import warnings

import datapipes_ext as dx

from . import pipes
from .reading import Run, read, rows_in, spell
from .write_states import save


def named(**options):
    sources = {"web": pipes.shuffled(30), "code": pipes.shuffled(12, 1000)}
    return dx.mix(sources, {"web": 3, "code": 1}, **options)


NEW_PIPES = {
    "named mix": named,
    "named mix, never": lambda: named(stop="never"),
    "named mix of packed rows": lambda: (
        dx.mix(
            {
                "web": pipes.corpus().pack_sequences(8, shuffle=True),
                "code": pipes.corpus(15, 1000).pack_sequences(8, overflow="wrap", shuffle=True),
            },
            {"web": 2, "code": 1},
            stop="never",
        )
        .batch(2)
        .join_sequences(attention="positions")
    ),
    "weights": lambda: pipes.table().sample_batches(3, weights=[1 + n % 4 for n in range(41)]),
    "within": lambda: pipes.table().sample_batches(
        3, shuffle=True, within=[n % 3 for n in range(41)]
    ),
    "balance": lambda: pipes.packed(90, balance=True),
}
# The second history changes the ranks twice. A pipe gets those that it allows.
HISTORIES = [
    (1, [Run(2, 0, False, 3)]),
    (2, [Run(3, 0, False, 1), Run(1, 0, False, 2), Run(2, 0, False, 1)]),
]
STEPS_AHEAD = 12


def reader(name, workers=0, even=None):
    if name in NEW_PIPES:
        return dx.Loader(NEW_PIPES[name](), num_workers=workers, even=even, seed=3)
    return pipes.reader(name, workers, even)


def rows_after(name, state):
    """The rows of the next steps of two ranks."""
    batches, _ = read(functools.partial(reader, name), state, Run(2, 0, False, STEPS_AHEAD))
    return spell(rows_in(batches))


def cases():
    for name in [*pipes.PIPES, *pipes.ENDLESS, *pipes.PLANNERS, *NEW_PIPES]:
        for epoch, runs in HISTORIES:
            try:
                state, _ = save(functools.partial(reader, name), epoch, runs)
                yield {"pipe": name, "next": rows_after(name, state), "state": state}
            except ValueError as error:
                warnings.warn(f"{name}, epoch {epoch}: {error}", stacklevel=1)


if __name__ == "__main__":
    for case in cases():
        assert case["state"]["version"] == 3
        print(json.dumps(case, separators=(",", ":")))

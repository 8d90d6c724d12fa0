"""Writes states of format 2, each with the rows that it owes. It must run on release 5859de8.

With that release installed: python -m tests.migration.write_states > states.jsonl
"""

import functools
import json
import warnings

from . import pipes
from .reading import Run, by_source, read, read_runs, rows_in, spell

# Each is an epoch, and the runs that read a part of it. A pipe gets those that the release allowed.
HISTORIES = [
    (0, [Run(1, 0, None, 7)]),
    (2, [Run(3, 0, None, 2)]),
    (1, [Run(2, 0, False, 4)]),
    (1, [Run(2, 2, None, 3)]),
    (3, [Run(4, 2, None, 1), Run(1, 3, None, 2), Run(2, 0, None, 1)]),
]
# Pipes that resumed only on as many workers, which take long to start, have them in these cases.
WITH_WORKERS = {
    "dataset, shuffle, batch", "packed in pools, stateful", "Parquet, filter", "cycle, filter",
    "mixed streams, all", "header, stream", "stream, shuffle", "stream, stateful",
    "filter by chance", "header, mixed pipes",
}  # fmt: skip
OTHER_READERS = [Run(1, 0, False), Run(4, 0, False)]


def save(make, epoch, runs):
    """The state after these runs, and the rows that they read."""
    fresh, seen = make(0, None), []
    fresh.set_epoch(epoch)
    state = fresh.state_dict()
    for run in runs:
        batches, state = read(make, state, run)
        seen += rows_in(batches)
        if len(batches[-1]) < run.steps:
            raise ValueError("The epoch has ended.")
    return state, seen


def rest_of_the_passes(name, state, seen):
    whole = by_source(rows_in([*map(rows_in, pipes.ENDLESS[name][1]())]))
    coming = rows_in(read(functools.partial(pipes.reader, name), state, Run(steps=60))[0])
    seen, coming = by_source(seen), by_source(coming)
    counts = {source: -len(seen.get(source, [])) % len(rows) for source, rows in whole.items()}
    return [row for source, count in counts.items() for row in coming[source][:count]]


def case_of(name, epoch, runs):
    """`readers` is None if any ranks and workers give these rows, and else says which do."""
    make, last = functools.partial(pipes.reader, name), runs[-1]._replace(steps=None)
    state, seen = save(make, epoch, runs)
    if name in pipes.ENDLESS:
        owed, readers = rest_of_the_passes(name, state, seen), None
    elif "drop_last" not in name and (owed := on_any_readers(make, name, state)):
        readers = None
    else:
        owed, readers = read_runs(make, state, [last]), last[:3]
    return {"pipe": name, "readers": readers, "owed": spell(owed), "state": state}


def on_any_readers(make, name, state):
    if name.startswith("own "):
        return None
    try:
        first, second = (read_runs(make, state, [run]) for run in OTHER_READERS)
    except ValueError:
        return None
    return first if first == second else None


def allowed_case(name, epoch, runs):
    """Where ranks could take equal steps only by repeating rows, `even` has to be given."""
    for even in (None, True, False):
        chosen = [run._replace(even=even) if run.even is None else run for run in runs]
        try:
            case = case_of(name, epoch, chosen)
        except (ValueError, UserWarning):
            continue
        if not (even and case["readers"]):  # which rows were repeated is no promise
            return case
    return None


def cases():
    own = [f"own {name}" for name in pipes.OWN]
    for name in [*pipes.PIPES, *pipes.ENDLESS, *pipes.PLANNERS, *own]:
        for epoch, runs in [(1, HISTORIES[0][1])] if name in own else HISTORIES:
            case = allowed_case(name, epoch, runs)
            if case and (name in WITH_WORKERS or not (case["readers"] and runs[-1].workers)):
                yield case


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    warnings.filterwarnings("error", "The . ranks can take equal steps")
    for case in cases():
        assert case["state"]["version"] == 2
        print(json.dumps(case, separators=(",", ":")))

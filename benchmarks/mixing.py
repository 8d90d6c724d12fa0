"""A mix of three Arrow tables, beside one table of the same rows and other ways to mix.

The weights are the tables' shares of the rows, so that every side reads about as many. Each side
draws its own order, so they are compared on the number of batches alone.
"""

from functools import partial

import numpy as np
import pyarrow as pa

import datapipes_ext as dx

from . import by_hand
from .harness import Case, Peer, optional
from .sequences import LENGTH, corpus, draw_lengths

WEIGHTS = [3, 2, 1]
SIZE, LONGEST = 64, 128


def hundreds_of(batches):
    return round(sum(1 for _ in batches) / 100)


def padded(source):
    return source.sample_batches(SIZE, shuffle=True).pad_nested(max_length=LONGEST)


def packed(source):
    return source.pack_sequences(LENGTH, 4, overflow="split", shuffle=True).join_sequences(
        attention="positions"
    )


def interleaved(datasets, parts):
    """Its quickest way to the same batches: as Arrow, padded by NumPy."""
    sources, shares = [*map(datasets.Dataset, parts)], np.array(WEIGHTS) / sum(WEIGHTS)
    mixed = datasets.interleave_datasets(sources, shares, 0, stopping_strategy="all_exhausted")
    for batch in mixed.shuffle(0).with_format("arrow").iter(SIZE):
        yield by_hand.gather(*by_hand.flat(batch["input_ids"]), np.arange(len(batch)), LONGEST)


def mixed_by_hand(parts):
    offsets, values = by_hand.flat(pa.concat_tables(parts)["input_ids"])
    for rows in by_hand.shuffled_batches(len(offsets) - 1, SIZE):
        yield by_hand.gather(offsets, values, rows, LONGEST)


def cases():
    datasets = optional("datasets")
    parts = [corpus(draw_lengths(10_000 * weight, 50)) for weight in WEIGHTS]
    whole = pa.concat_tables(parts).combine_chunks()

    def tables():
        return [*map(dx.Table.from_arrow, parts)]

    def one_table(pipe_of):
        return Peer("one table", lambda: hundreds_of(pipe_of(dx.Table.from_arrow(whole))), 0.8)

    peers = [
        one_table(padded),
        Peer("concat_tables and a NumPy gather", lambda: hundreds_of(mixed_by_hand(parts))),
        datasets
        and Peer("interleave_datasets", lambda: hundreds_of(interleaved(datasets, parts)), 10),
    ]
    case = partial(Case, rounds=7)
    name = "mix and read an epoch"
    yield case(
        f"{name}, padded batches of 64",
        lambda: hundreds_of(padded(dx.mix(tables(), WEIGHTS))),
        peers,
    )
    yield case(
        f"{name}, packed rows",
        lambda: hundreds_of(packed(dx.mix(tables(), WEIGHTS))),
        [one_table(packed)],
    )
    yield case(
        f"{name}, batches of three pipes",
        lambda: hundreds_of(dx.mix([*map(padded, tables())], WEIGHTS)),
        [one_table(padded)],
    )

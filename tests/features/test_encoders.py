import collections
import copy
import gc
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext.features import counting

from . import reference
from .test_encode import columns

STORED = Path(__file__).parents[1] / "stored"


def examples():
    """What the stored files hold."""
    return {
        "hash": dx.Hash(1000),
        "plain hash": dx.Hash(2**40, reserved=0),
        "text": dx.Vocabulary(["hat", "", "größe", "7"], unknown=3),
        "bytes": dx.Vocabulary([b"\xff\x00", b"hat"]),
        "ints": dx.Vocabulary([7, -(2**63), 2**64 - 1], unknown=2),
        "empty": dx.Vocabulary([]),
        "buckets": dx.Buckets([-math.inf, 0.5, 7, 2**60 + 1]),
    }


@pytest.mark.parametrize("suffix", ["pt", "pickle"])
def test_encoders_of_format_1_open_and_give_the_ids_that_they_gave(suffix):
    path = STORED / f"encoders_format_1.{suffix}"
    stored = torch.load(path) if suffix == "pt" else pickle.loads(path.read_bytes())
    assert stored["encoders"] == examples()
    for name, encoder in stored["encoders"].items():
        assert dx.encode(stored["values"][name], encoder).tolist() == stored["ids"][name]
    assert stored["encoders"]["ints"].words == [7, -(2**63), 2**64 - 1]


def test_encoders_are_values(tmp_path):
    encoders = examples()
    torch.save(encoders, tmp_path / "saved.pt")
    assert torch.load(tmp_path / "saved.pt") == copy.deepcopy(encoders) == examples()
    assert len({*encoders.values(), *examples().values()}) == len(encoders)
    assert dx.Vocabulary(["ab", "c"]) != dx.Vocabulary(["a", "bc"])
    assert [*map(len, encoders.values())] == [1000, 2**40, 8, 4, 6, 2, 6]


def test_serving_needs_no_pyarrow():
    code = (
        "import sys, torch, datapipes_ext as dx; "
        f"encoders = torch.load({str(STORED / 'encoders_format_1.pt')!r})['encoders']; "
        "dx.to_keyed_jagged(dx.encode([dict.fromkeys(encoders, [7])], encoders), encoders); "
        "assert 'pyarrow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@given(columns(), st.integers(0, 2), st.none() | st.integers(0, 4))
def test_fit_orders_by_count_and_then_by_word(loops, column, min_count, max_size):
    rows, depth, kind = column
    counts = collections.Counter(reference.leaves(rows, depth))
    words = sorted((w for w in counts if counts[w] >= min_count), key=lambda w: (-counts[w], w))
    arrow = pa.array(rows, kind)
    parts = [pa.array([row], kind) for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "_AT_ONCE", 2)
        for values in (rows, iter(rows), arrow, pa.chunked_array(parts), parts, iter(parts)):
            fitted = dx.Vocabulary.fit(values, min_count=min_count, max_size=max_size)
            assert fitted.words == words[:max_size]
            assert not fitted.words or fitted == dx.Vocabulary(words[:max_size])


@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([[10, 9], [3, 3]]),
        np.array([10, 9, 3, 3], np.uint8),
        dx.pack_nested([[10, 9, 3], [3]]),
        dx.Table.from_arrow({"x": pa.array([10, None, 9, 3, 3])})["x"],
        pd.Series([[10, 9], [3, 3]]),
        pd.Series([10, 9, None, 3, 3], dtype="Int64"),
        pl.Series([[10, 9], [3, 3]]),
        pa.DictionaryArray.from_arrays([0, 1, 2, 3], [3, 10, 9, 3]),
        [torch.tensor([10, 3]), [np.int8(9)], pa.array([3], pa.uint64()), pa.nulls(2)],
        {"first": [10, 3], "second": [9, 3]}.values(),
    ],
)
def test_fit_takes_any_column(values):
    assert dx.Vocabulary.fit(values, unknown=0) == dx.Vocabulary([3, 9, 10], unknown=0)


def test_fit_counts_large_arrays_with_small_ones():
    parts = [np.arange(5000) % 2, torch.arange(5000) % 3, [2] * 2000, torch.tensor([1, 1])]
    assert dx.Vocabulary.fit(parts).words == [1, 0, 2]


def test_decode_undoes_encode():
    vocabulary = dx.Vocabulary(pa.array(["a", "b"]), unknown=2)
    ids = dx.encode([["b", "other", None], [], ["a"]], vocabulary)
    assert vocabulary.decode(ids) == [["b", None, None], [], ["a"]]
    assert vocabulary.decode(ids.values[0]) == "b"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dx.Hash(1), "size must be at least 2"),
        (lambda: dx.Hash(1e6), "size must be an int"),
        (lambda: dx.Hash(9, reserved=-1), "reserved must be at least 0"),
        (lambda: dx.Vocabulary(["a", "b", "a"]), r"words\[2\] is str 'a', and so is words\[0\]"),
        (lambda: dx.Vocabulary(["a", None]), r"words\[1\] must be"),
        (lambda: dx.Vocabulary([1.5, None]), r"words\[0\] must be"),
        (lambda: dx.Vocabulary(["a", 1]), "one type, got int and str"),
        (lambda: dx.Vocabulary("words.txt"), "must be a list of words"),
        (lambda: dx.Vocabulary({"a", "b"}), "in the order of their ids"),
        (lambda: dx.Vocabulary({"a": 5}), "in the order of their ids"),
        (lambda: dx.Vocabulary(["a"]).decode([3]), "from 0 to 2, got 3"),
        (lambda: dx.Vocabulary(["a"]).decode([-1]), "from 0 to 2, got -1"),
        (lambda: dx.Vocabulary(["a"]).decode([1.0]), "takes ints"),
        (lambda: dx.Vocabulary.fit("words"), "needs a column"),
        (lambda: dx.Vocabulary.fit([1.5]), "got float 1.5"),
        (lambda: dx.Vocabulary.fit([{"x": "a"}]), "got dict"),
        (lambda: dx.Vocabulary.fit(pa.array([1.5])), "got double"),
        (lambda: dx.Vocabulary.fit(pa.table({"x": ["a"]})), "got struct"),
        (lambda: dx.Vocabulary.fit([pa.array(["a"]), [1]]), "one type"),
        (lambda: dx.Buckets([1, 3, 2]), r"sorted, but edges\[2\] is 2 and edges\[1\] is 3"),
        (lambda: dx.Buckets([1, math.nan]), r"edges\[1\] is NaN"),
        (lambda: dx.Buckets(["1"]), r"edges\[0\] must be"),
        (lambda: dx.Buckets(10), "must be a list"),
        (lambda: dx.Encode({"x": {"y": 10}}), r'encoders\["x"\]\["y"\] must be'),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        make()


def test_a_corrupt_saved_vocabulary_is_refused():
    saved = pickle.dumps(dx.Vocabulary(["abc"]))
    with pytest.raises(ValueError, match="corrupt"):
        pickle.loads(saved.replace((3).to_bytes(8, "little"), (99).to_bytes(8, "little")))


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="needs Linux")
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to freed memory")
def test_a_forked_worker_shares_the_vocabulary():
    words = pa.array(np.arange(10**8, 10**8 + (400_000 if dx.COMPILED else 1000))).cast(pa.string())
    vocabulary = dx.Vocabulary.fit(words)

    def private_kilobytes():
        return int(
            Path("/proc/self/smaps_rollup").read_text().split("Private_Dirty:")[1].split()[0]
        )

    def growth(_):
        gc.freeze()  # or a collection would copy the pages of all other objects
        dx.encode(words[:10], vocabulary)
        before = private_kilobytes()
        for start in range(0, len(words), 4000):
            dx.encode(words[start : start + 4000], vocabulary)
        return private_kilobytes() - before

    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": growth}
    assert next(iter(torch.utils.data.DataLoader([0], **options))) < 5000  # of its 15,000

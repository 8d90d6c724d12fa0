import contextlib
import itertools
import pickle
import tracemalloc
import warnings

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext import kernels
from datapipes_ext.loading.packing.documents import TableDocuments
from datapipes_ext.tables.base import store_of

from ..kernels.test_loops import WILD, from_source
from ..reference import assert_same
from .token_files import CODES, bare, llm_c, megatron, sparse

SEQUENCES = st.lists(st.integers(0, 100), max_size=6)
DOCUMENTS = st.lists(st.lists(SEQUENCES, max_size=3), max_size=12)
TOKENS = [5, 6, 9, 7, 9, 9, 8]


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    return lambda: tmp_path_factory.mktemp("tokens")


def rows(paths, **options):
    return dx.Table.from_tokens(paths, **options)["input_ids"].tolist()


def joined(documents):
    return [[*itertools.chain(*document)] for document in documents]


@given(st.lists(DOCUMENTS, min_size=1, max_size=3), st.sampled_from([*CODES]))
def test_a_row_of_megatrons_files_is_a_document(new_folder, files, dtype):
    folder = new_folder()
    for number, documents in enumerate(files):
        megatron(folder / f"{number}.bin", documents, dtype)
    expected = joined(itertools.chain(*files))
    table = dx.Table.from_tokens(folder)
    assert table["input_ids"].tolist() == expected
    assert table["input_ids"].dtype == getattr(torch, dtype)
    assert table.lengths("input_ids").tolist() == [*map(len, expected)]
    assert [row["input_ids"].tolist() for row in table] == expected


def test_ways_to_name_megatrons_files(tmp_path):
    path = megatron(tmp_path / "a.bin", [[[1, 2]], [[3]]])
    for paths in (path, [str(path)], tmp_path / "a.idx", tmp_path / "*", tmp_path / "**"):
        assert rows(paths) == rows(paths, dtype=torch.uint16, eos=1) == [[1, 2], [3]]
    with (tmp_path / "a.idx").open("ab") as index:
        index.write(bytes(2))  # the modes of multimodal data
    assert rows([path, path]) == [[1, 2], [3]] * 2
    with pytest.raises(FileNotFoundError, match="No token file is at"):
        rows(tmp_path / "b*")


def npy(path, tokens, dtype="uint16"):
    np.save(path.with_suffix(".npy"), np.array(tokens, dtype))
    return path.with_suffix(".npy")


@pytest.mark.parametrize(
    ("write", "dtype"),
    [
        (bare, "uint16"),
        (lambda path, tokens: bare(path.with_suffix(".npy"), tokens, "uint32"), np.uint32),
        (npy, None),
        (lambda path, tokens: npy(path, tokens, "int64"), None),
        (llm_c, None),
        (lambda path, tokens: llm_c(path, tokens, "uint32"), None),
        (lambda path, tokens: llm_c(path, tokens, "uint32", 20240801, 7), "uint32"),
    ],
)
def test_eos_ends_a_document_and_so_does_a_file(write, dtype, tmp_path):
    paths = [write(tmp_path / f"{n}.bin", t) for n, t in enumerate([TOKENS, [], [4, 9]])]
    assert rows(paths, dtype=dtype) == [TOKENS, [4, 9]]
    assert rows(paths, dtype=dtype, eos=9) == [[5, 6, 9], [7, 9], [9], [8], [4, 9]]


def test_documents_are_found_across_the_blocks_of_a_scan(tmp_path, monkeypatch):
    monkeypatch.setattr("datapipes_ext.tables.mapped.token_files._TOKENS_AT_ONCE", 2)
    path = bare(tmp_path / "a.bin", TOKENS)
    assert rows(path, dtype="uint16", eos=9) == [[5, 6, 9], [7, 9], [9], [8]]


def test_each_row_of_an_array_is_a_document(tmp_path):
    path = npy(tmp_path / "a", [[1, 2, 3], [4, 5, 6]])
    assert rows(path) == [[1, 2, 3], [4, 5, 6]] and rows(path, eos=2) == [[1, 2], [3, 4, 5, 6]]


def cut_short(path, suffix=None):
    target = path.with_suffix(suffix) if suffix else path
    target.write_bytes(target.read_bytes()[:-2])
    return path


def with_index_byte(path, place, value):
    index = bytearray(megatron(path, [[[1, 2]], [[3]], [[4, 5]]]).with_suffix(".idx").read_bytes())
    index[place] = value
    path.with_suffix(".idx").write_bytes(index)
    return path


@pytest.mark.parametrize(
    ("write", "options", "cause"),
    [
        (lambda path: bare(path, TOKENS), {}, "Pass dtype"),
        (lambda path: bare(path, TOKENS), {"dtype": "uint32"}, "14 bytes are not a whole number"),
        (lambda path: bare(path, TOKENS), {"dtype": "uint16", "eos": 100_257}, "cannot hold eos"),
        (lambda path: llm_c(path, TOKENS), {"dtype": "int32"}, "are uint16, and dtype is int32"),
        (lambda path: llm_c(path, TOKENS, version=2), {}, "unknown version 2"),
        (lambda path: llm_c(path, TOKENS, magic=20250101), {"dtype": "uint16"}, "unknown number"),
        (lambda path: cut_short(llm_c(path, TOKENS)), {}, "counts 7 tokens"),
        (lambda path: cut_short(npy(path, TOKENS)), {}, r"does not fit the shape \(7,\)"),
        (lambda path: npy(path, TOKENS, "float32"), {}, "holds <f4"),
        (lambda path: npy(path, TOKENS, ">u2"), {}, "holds >u2"),
        (lambda path: npy(path, np.eye(2, order="F")), {}, "by column"),
        (
            lambda path: cut_short(megatron(path, [[TOKENS]])),
            {},
            "12 bytes, and .* for 14",
        ),
        (lambda path: cut_short(megatron(path, [[TOKENS]]), ".idx"), {}, "not the right size"),
        (lambda path: with_index_byte(path, 0, 0), {}, "does not begin as"),
        (lambda path: with_index_byte(path, 17, 7), {}, "not one of integers"),
        (lambda path: with_index_byte(path, -8, 2), {}, "do not cover"),
        (lambda path: with_index_byte(path, 34 + 12 + 8, 2), {}, "is damaged"),
    ],
)
def test_a_file_that_shows_a_fault_raises(write, options, cause, tmp_path):
    path = write(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=cause) as error:
        rows(path, **options)
    assert str(path) in str(error.value)


def test_bad_options_and_files_that_differ(tmp_path):
    paths = [npy(tmp_path / "a", TOKENS), npy(tmp_path / "b", TOKENS, "int32")]
    with pytest.raises(ValueError, match=r"b\.npy holds int32 tokens, and .*a\.npy holds uint16"):
        rows(paths)
    with pytest.raises(TypeError, match="dtype must be a type of integers"):
        rows(paths[0], dtype=torch.float32)
    with pytest.warns(UserWarning, match="is eos=50256"):
        assert rows(paths[0], eos=50256) == [TOKENS]


def test_a_bare_file_that_begins_with_padding_has_no_header(tmp_path):
    tokens = [7, 8, 9] + [0] * 1000
    assert rows(bare(tmp_path / "a.bin", tokens), dtype="uint16") == [tokens]


@given(st.data())
def test_damaged_headers_and_indexes_raise_or_give_tokens_of_the_file(new_folder, data):
    path = new_folder() / "a.bin"
    documents = [[[1, 2], [3]], [], [[4]], [[5, 6, 7]], [[], [8]]]
    write = data.draw(st.sampled_from([None, npy, llm_c]))
    path = write(path, range(1, 9)) if write else megatron(path, documents)
    damaged = path if write else path.with_suffix(".idx")
    content = bytearray(damaged.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        place = data.draw(st.integers(0, {None: len(content), npy: 128, llm_c: 12}[write] - 1))
        content[place] = data.draw(st.sampled_from([0, 1, 2, 4, 128, 255]) | st.integers(0, 255))
    damaged.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        with warnings.catch_warnings(action="ignore"):
            table = dx.Table.from_tokens(path)
        tokens = table["input_ids"].values.numpy().tobytes()
        stream = TableDocuments(store_of(table), "input_ids").index()
        sizes = stream.cut(np.arange(stream.items), np.arange(stream.items) + 1)[2]
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert path.read_bytes().endswith(tokens) and sizes.tolist() == [1] * stream.items


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("loops", [kernels.file_offsets, from_source("file_offsets")])
@given(st.data())
def test_the_loops_stay_within_any_index(loops, data):
    def numbers(dtype):
        values = np.array(data.draw(st.lists(WILD, max_size=5)), np.int64)
        return values.astype(dtype).tobytes()

    count, size = data.draw(st.integers(0, 6)), data.draw(st.integers(0, 12))
    body = numbers("<i4") + numbers("<i8") + numbers("<i8")
    sequences = data.draw(st.integers(-1, 6))
    index = loops.Index(count, size, body, unit=1 + (sequences >= 0), sequences=sequences)
    parts = [index], np.array([0, count]), np.array([0, size])
    wanted, out = np.array([data.draw(WILD)]), np.zeros(2, np.int64)
    if loops.locate_rows(*parts, wanted, out) < 0:
        assert 0 <= out[0] <= out[1] <= size
    if loops.find_rows(*parts, wanted, out) < 0:
        assert 0 <= out[0] < count


def tables_of(documents, folder):
    """The same rows in memory, in slices of chunks, in views and in files."""
    half = len(documents) // 2
    lists = pa.array([[0], *documents], pa.list_(pa.int32()))
    chunks = pa.chunked_array([lists[1 : half + 1], lists[:0], lists[half + 1 :]])
    yield dx.Table.from_arrow({"input_ids": chunks})
    yield dx.Table.from_arrow({"input_ids": lists}).take(range(1, len(lists)))
    megatron(folder / "a.bin", [[row[:1], row[1:]] for row in documents[:half]])
    megatron(folder / "b.bin", [[row] if row else [] for row in documents[half:]])
    yield dx.Table.from_tokens(folder)


@given(st.lists(SEQUENCES | st.just([1] * 500), max_size=40).filter(any), st.data())
def test_cuts_of_the_stream_are_slices_of_all_the_tokens(new_folder, documents, data):
    places = [(row, at) for row, tokens in enumerate(documents) for at in range(len(tokens))]
    ends = st.sets(st.integers(0, len(places)), min_size=2, max_size=2).map(sorted)
    cuts = data.draw(st.lists(ends, min_size=1, max_size=4))
    for table in tables_of(documents, new_folder()):
        stream = TableDocuments(store_of(table), "input_ids").index()
        *pieces, offsets = stream.cut(*np.array(cuts).T.copy())
        assert stream.items == len(places) and pieces[2].all()
        for (start, stop), (first, last) in zip(cuts, itertools.pairwise(offsets), strict=True):
            own = zip(*(array[first:last] for array in pieces), strict=True)
            found = [(row, at) for row, begin, size in own for at in range(begin, begin + size)]
            assert found == places[start:stop]


def test_token_files_have_the_views_of_any_table(tmp_path):
    table = dx.Table.from_tokens(megatron(tmp_path / "a.bin", [[[1, 2, 3]], [], [[4], [5]]]))
    other = dx.Table.from_arrow({"input_ids": [[1, 2, 3], [], [4, 5]]})
    for view in (
        lambda table: table.take([2, 0]).with_columns(n=[7, 8]),
        lambda table: table.windows(2),
        lambda table: dx.mix([table, other], seed=1),
    ):
        copied = pickle.loads(pickle.dumps(view(table)))
        assert copied["input_ids"].tolist() == view(other)["input_ids"].tolist()
    assert "list<uint16>, lengths 0-3" in repr(table)


@contextlib.contextmanager
def within_memory(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("document", [None, 10**6])
def test_a_trillion_tokens_are_shuffled_and_resumed_in_little_memory(document, tmp_path):
    try:
        path = sparse(tmp_path / "a.bin", 10**12, document)
    except OSError:
        pytest.skip("the filesystem has no sparse files of this size")

    def loaders(path):
        table = dx.Table.from_tokens(path, dtype="uint16")
        rows = table.pack_sequences(1000, 2, overflow="wrap", shuffle=True)
        yield dx.Loader(rows.join_sequences(attention="positions"))
        yield dx.Loader(table.sample_batches(2, shuffle=True).pad_nested(max_length=1000).cycle())

    for loader in loaders(bare(tmp_path / "small.bin", TOKENS)):
        next(iter(loader))  # for the imports
    with within_memory(500_000):
        for loader, resumed in zip(loaders(path), loaders(path), strict=True):
            batches = iter(loader)
            assert next(batches)["input_ids"].shape[1] == 1000
            resumed.load_state_dict(loader.state_dict())
            assert next(iter(resumed))["input_ids"].shape == next(batches)["input_ids"].shape
            assert resumed.state_dict() == loader.state_dict()
        assert len(next(loaders(path))) == 10**12 // 2000
    path.unlink()


@given(st.lists(st.integers(0, 9), max_size=12), st.integers(1, 12), st.integers(1, 3), st.data())
def test_wrapped_rows_are_cuts_that_hold_each_token_once(new_folder, lengths, length, size, data):
    ids = itertools.count()
    documents = [[next(ids) for _ in range(count)] for count in lengths]
    total, options = sum(lengths), {"overflow": "wrap", "shuffle": data.draw(st.booleans())}
    sources = [*tables_of(documents, new_folder())]
    if documents:
        sources.append(dx.as_datapipe([{"input_ids": row} for row in documents]))
    found = [
        [
            row
            for b in source.pack_sequences(length, size, **options)
            for row in b["input_ids"].tolist()
        ]
        for source in sources
    ]
    assert all(rows == found[0] for rows in found)
    cuts = joined(found[0])
    assert sorted(itertools.chain(*cuts)) == list(range(total))
    assert all(len(cut) == length for cut in cuts[:-1])
    assert all((b - a) % total == 1 for cut in cuts for a, b in itertools.pairwise(cut))
    owner = [row for row, count in enumerate(lengths) for _ in range(count)]
    for row in found[0]:
        assert all(owner[piece[0]] == owner[piece[-1]] for piece in row)
        for before, after in itertools.pairwise(row):
            assert owner[before[-1]] != owner[after[0]] or after[0] == 0


def test_a_wrapped_batch_comes_from_all_over_and_its_cuts_move(tmp_path):
    table = dx.Table.from_tokens(npy(tmp_path / "a", range(60_000)))
    rows = table.pack_sequences(100, 32, overflow="wrap", shuffle=True)
    loader = dx.Loader(rows.join_sequences(attention="positions"))
    firsts = [next(iter(loader))["input_ids"][:, 0] for _ in range(4)]
    assert all(len((first // 6000).unique()) >= 8 for first in firsts)
    assert len({int(first[0]) % 100 for first in firsts}) > 2
    assert_same(next(iter(pickle.loads(pickle.dumps(rows)))), next(iter(rows)))


def test_token_files_mix_with_a_corpus_that_has_other_columns(tmp_path):
    np.array([1, 2], np.uint16).tofile(tmp_path / "web.bin")
    code = {"input_ids": [[3, 4]], "attention_mask": [[1, 1]], "url": ["a"]}
    corpora = {
        "web": dx.Table.from_tokens(tmp_path / "web.bin", dtype="uint16"),
        "code": dx.Table.write(code, tmp_path / "code.arrow"),
    }
    rows = {name: table.pack_sequences(2, overflow="wrap") for name, table in corpora.items()}
    (batch,) = dx.mix(rows).batch(2).join_sequences(attention="positions")
    assert sorted(batch["input_ids"].tolist()) == [[1, 2], [3, 4]]


@pytest.mark.parametrize("name", ["train.bin.gz", "meta.pkl"])
def test_a_file_of_another_format_is_not_read_as_bare_tokens(tmp_path, name):
    for own in ("train.ds", "val"):
        (tmp_path / own).write_bytes(bytes(4))
    assert len(dx.Table.from_tokens(tmp_path / "*", dtype="uint16")) == 2
    (tmp_path / name).write_bytes(bytes(4))
    with pytest.raises(ValueError, match=f"{name} as tokens: .* does not hold bare tokens"):
        dx.Table.from_tokens(tmp_path / "*", dtype="uint16")

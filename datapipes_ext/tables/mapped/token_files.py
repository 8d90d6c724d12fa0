"""Files of token ids: Megatron's with their index, NumPy's, llm.c's, and bare ones."""

import io
import os
import re
import struct
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...containers.deferred import Numbers, Selection
from ...containers.dtypes import FROM_NUMPY, TO_NUMPY, Array
from ...errors import describe
from ...kernels.file_offsets import Index
from ...kernels.gather import Chunks, Runs
from ..columns.numbers import NumberColumn
from ..columns.stored import Columns
from ..list_index import ListIndex
from ..parquet.finding import Paths
from .files import MappedFile, local_files, names_ending

_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_VERSIONS, _LLM_C_HEADER_BYTES = {20240520: 1, 20240801: 7}, 1024
_NPY_MAGIC, _NPY_HEADER_BYTES = b"\x93NUMPY", 1 << 14
# Bare tokens have no mark, so a glob could make tokens of archives and notes.
_OTHER_FORMATS = re.compile(
    r"\.(gz|zstd?|bz2|xz|lz4|zip|tar|npz|pt|pkl|safetensors|parquet|arrow|jsonl?|csv|txt|md|py)$"
)
_TOKENS_AT_ONCE = 1 << 20
_TOKENS_IN_DIGEST = 256


class TokenFile:
    """The layout of one file. It pickles as its paths, and the ends of documents that it found."""

    def __init__(self, path: str, dtype: np.dtype[Any] | None, eos: int | None) -> None:
        index_path = path.removesuffix(".bin") + ".idx"
        self.file, self.path = MappedFile(path), path
        self.index_file = MappedFile(index_path) if os.path.exists(index_path) else None
        self.start, self.rows = 0, 1
        self.offsets: Array | None = None
        stated = self._read_index_header() if self.index_file else self._read_header()
        if stated is None and dtype is None:
            raise self._error('it does not say what type its tokens have. Pass dtype="uint16", say')
        if stated is not None and dtype is not None and stated != dtype:
            raise self._error(f"it says that its tokens are {stated}, and dtype is {dtype}")
        self.dtype: np.dtype[Any] = np.dtype(dtype if stated is None else stated)
        if (len(self.file.bytes) - self.start) % self.dtype.itemsize:
            size = len(self.file.bytes)
            raise self._error(f"its {size:,} bytes are not a whole number of {self.dtype} tokens")
        self.has_eos = False
        if eos is not None and self.index_file is None:
            self._end_documents_at(eos)

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"Cannot read {self.path} as tokens: {cause}.")

    @property
    def tokens(self) -> Array:
        return self.file.bytes[self.start :].view(self.dtype)

    def index(self) -> Index:
        size = len(self.tokens)
        if self.index_file is not None:
            body = self.index_file.bytes[_INDEX_HEADER.size :]
            return Index(self.rows, size, body, unit=self.dtype.itemsize, sequences=self._sequences)
        if self.offsets is not None:
            return Index(len(self.offsets) - 1, size, self.offsets.view(np.uint8))
        return Index(self.rows if size else 0, size)

    def _read_index_header(self) -> np.dtype[Any]:
        """Check what can be at once. The offsets between the ends are checked as they are read."""
        assert self.index_file is not None
        data, size = self.index_file.bytes, len(self.file.bytes)
        header = data[: _INDEX_HEADER.size].tobytes().ljust(_INDEX_HEADER.size, b"\xff")
        magic, version, code, count, bounds = _INDEX_HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1):
            raise self._error("its .idx does not begin as version 1 of Megatron's index does")
        if code not in _INDEX_DTYPES:
            raise self._error(f"its .idx has the type number {code}, which is not one of integers")
        # Multimodal data has one more byte for each sequence.
        if not bounds or len(data) - _INDEX_HEADER.size - 12 * count - 8 * bounds not in (0, count):
            raise self._error(f"its .idx is not the right size for {count:,} sequences")
        dtype: np.dtype[Any] = np.dtype(_INDEX_DTYPES[code])
        ends = np.cumsum([_INDEX_HEADER.size, 4 * count, 8 * count, 8 * bounds])
        _, lengths, offsets, documents, _ = np.split(data, ends)
        if (_number(documents[:8]), _number(documents[-8:]), _number(offsets[:8])) != (0, count, 0):
            raise self._error("the documents in its .idx do not cover all of the sequences")
        expected = _number(offsets[-8:]) + _number(lengths[-4:]) * dtype.itemsize
        if expected != size:
            raise self._error(f"it has {size:,} bytes, and its .idx is for {expected:,}")
        self.rows, self._sequences = bounds - 1, count
        return dtype

    def _read_header(self) -> np.dtype[Any] | None:
        """The type of the tokens, if the file has a header."""
        data = self.file.bytes
        if data[: len(_NPY_MAGIC)].tobytes() == _NPY_MAGIC:
            return self._read_npy_header()
        if suffix := _OTHER_FORMATS.search(self.path):
            raise self._error(
                f"a {suffix[0]} file does not hold bare tokens. Unpack it, or name other files"
            )
        magic, version, count = (_number(data[at : at + 4]) for at in (0, 4, 8))
        # Some forks write uint32 under the number for uint16, so the size decides.
        fitting = [n for n in (2, 4) if len(data) == _LLM_C_HEADER_BYTES + n * count]
        if magic not in _LLM_C_VERSIONS:
            if count and fitting and not data[12:_LLM_C_HEADER_BYTES].any():
                raise self._error(f"it has a header like llm.c's, with the unknown number {magic}")
            return None
        if version != _LLM_C_VERSIONS[magic]:
            raise self._error(f"it has llm.c's header, with the unknown version {version}")
        if version == 7:
            fitting = [n for n in fitting if n == 4]
        if not fitting:
            raise self._error(f"its header counts {count:,} tokens, in {len(data):,} bytes")
        self.start = _LLM_C_HEADER_BYTES
        return np.dtype(f"<u{fitting[0]}")

    def _read_npy_header(self) -> np.dtype[Any]:
        header, npy = io.BytesIO(self.file.bytes[:_NPY_HEADER_BYTES].tobytes()), np.lib.format
        try:
            is_first = npy.read_magic(header) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, by_column, dtype = read(header)
        except Exception as error:  # NumPy lets those of Python's parser through
            raise self._error(f"its .npy header is damaged: {error}") from error
        self.start = header.tell()
        if not (dtype.kind in "iu" and dtype.isnative and len(shape) in (1, 2)) or by_column:
            raise self._error(
                f"it holds {dtype.str} of shape {shape}{' by column' * by_column}, and tokens are "
                "little-endian integers in one row or several"
            )
        self.rows = shape[0] if len(shape) == 2 else 1
        size = self.start + self.rows * shape[-1] * dtype.itemsize
        if min(shape) < 0 or self.start % dtype.itemsize or size != len(self.file.bytes):
            raise self._error(f"its size does not fit the shape {shape} in its header")
        return dtype

    def _end_documents_at(self, eos: int) -> None:
        tokens, ends = self.tokens, [np.zeros(1, np.int64)]
        if not np.iinfo(self.dtype).min <= eos <= np.iinfo(self.dtype).max:
            raise self._error(f"its tokens are {self.dtype}, which cannot hold eos={eos}")
        self.file.expect(scan=True)
        for start in range(0, len(tokens), _TOKENS_AT_ONCE):
            block = tokens[start : start + _TOKENS_AT_ONCE]
            ends.append(np.flatnonzero(block == eos) + start + 1)
        self.file.expect(scan=False)
        self.has_eos = any(map(len, ends[1:]))
        if len(tokens) and tokens[-1] != eos:
            ends.append(np.array([len(tokens)]))
        self.offsets = np.concatenate(ends)


def _number(data: Array) -> int:
    return int.from_bytes(data.tobytes(), "little")


class TokenColumn(NumberColumn):
    """Lists whose offsets are looked up for each batch, so that opening reads none of them."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self._index = ListIndex([file.index() for file in files], [file.path for file in files])
        values = Chunks([file.tokens for file in files])
        axes: list[Any] = [self._index]
        super().__init__(FROM_NUMPY[values.dtype], values, axes)

    def select(self, entries: Array) -> Selection:
        lists = Numbers(self.dtype, self.values, [Runs([self._index.bounds(entries)])])
        return Selection(lists, np.arange(1, 2 * len(entries), 2))

    def lengths(self, entries: Array) -> Array:
        bounds = self._index.bounds(entries)
        return bounds[2::2] - bounds[1:-1:2]

    def digest(self, entries: Array) -> int:
        """One document may be a whole file, so only its length and its start are read."""
        lengths = self.lengths(entries)
        starts = self.cut(entries, np.zeros_like(entries), np.minimum(lengths, _TOKENS_IN_DIGEST))
        return zlib.crc32(lengths.tobytes(), starts.digest(np.arange(1, 2 * len(entries), 2)))


class TokenFiles:
    def __init__(self, paths: Paths, dtype: Any, eos: int | None) -> None:
        found = local_files(paths, "token", lambda folder: names_ending(folder, ".bin", ".npy"))
        # An index stands for its tokens, unless a glob has matched both.
        named, dtype = set(found), _token_dtype(dtype)
        pairs = [(path, re.sub(r"\.idx$", ".bin", path)) for path in found]
        self._files = [TokenFile(b, dtype, eos) for a, b in pairs if a == b or b not in named]
        # An empty file may not show its type.
        first = next((file for file in self._files if len(file.tokens)), self._files[0])
        for file in self._files:
            if file.dtype != first.dtype and len(file.tokens):
                raise ValueError(
                    f"{file.path} holds {file.dtype} tokens, and {first.path} holds {first.dtype}. "
                    "Open them as two tables, and mix those."
                )
        scanned = [file for file in self._files if file.offsets is not None]
        if scanned and not any(file.has_eos for file in scanned):
            warnings.warn(
                f"No token of {scanned[0].path} is eos={eos}, so each file is one document. See "
                f"that eos and the type of the tokens, {first.dtype}, are right.",
                stacklevel=3,
            )

    @property
    def mapped(self) -> list[MappedFile]:
        return [each for file in self._files for each in (file.file, file.index_file) if each]

    def columns(self) -> tuple[Columns, int]:
        column = TokenColumn(self._files)
        return {"input_ids": column}, len(column)


def _token_dtype(dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(TO_NUMPY[dtype] if isinstance(dtype, torch.dtype) else dtype)
        if found.kind in "iu" and found.isnative:
            return found
    except (KeyError, TypeError):
        pass
    raise TypeError(f'dtype must be a type of integers, such as "uint16"; got {describe(dtype)}.')

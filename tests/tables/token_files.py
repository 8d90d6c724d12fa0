"""Writing token files in the layouts of other tools."""

import itertools
import struct

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def megatron_index(lengths, sequences_in_documents, dtype="uint16"):
    lengths = np.array(lengths, "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *sequences_in_documents], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(bounds))
    return header + lengths.tobytes() + offsets.tobytes() + bounds.tobytes()


def megatron(path, documents, dtype="uint16"):
    """Each document is a list of sequences of tokens."""
    sequences = [*itertools.chain(*documents)]
    index = megatron_index([*map(len, sequences)], map(len, documents), dtype)
    path.with_suffix(".idx").write_bytes(index)
    return bare(path, [*itertools.chain(*sequences)], dtype)


def bare(path, tokens, dtype="uint16", header=b""):
    path.write_bytes(header + np.array(tokens, dtype).tobytes())
    return path


def llm_c(path, tokens, dtype="uint16", magic=20240520, version=1):
    return bare(path, tokens, dtype, struct.pack("<3i", magic, version, len(tokens)) + bytes(1012))


def sparse(path, tokens, document=None):
    """So many uint16 zeros that take no room, with an index if `document` gives their length."""
    with open(path, "wb") as file:
        file.truncate(2 * tokens)
    if document:
        count = tokens // document
        path.with_suffix(".idx").write_bytes(megatron_index([document] * count, [1] * count))
    return path

"""The loops over words, compiled and as plain Python."""

import random

import numpy as np
from farmhash import fingerprint64
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx

from ..kernels.test_loops import array, wild


def test_the_fingerprint_is_farmhashs_at_every_length(loops):
    generator = random.Random(0)
    words = [generator.randbytes(length) for length in range(301) for _ in range(3)]
    words += [b"\xff" * length for length in range(301)]
    # The remainders by two coprime sizes fix all 64 bits.
    for size in (2**62, 2**62 - 1):
        ids = dx.encode(words, dx.Hash(size, reserved=0))
        assert ids.tolist() == [fingerprint64(word) % size for word in words]


def test_a_word_is_known_by_its_bytes_and_not_by_its_fingerprint(loops):
    for length in (1, 7, 8, 9, 16, 17, 40):
        for changed in range(length):
            known, slots = bytearray(b"w" * length), np.zeros(4, np.uint64)
            lexicon = loops.Lexicon(1, 1, loops.Words(known, array([0, length]).data), slots.data)
            assert lexicon.learn() == -1
            ids = array([0])
            lexicon.encode_objects([b"w" * length], ids)
            assert ids[0] == 2
            known[changed] ^= 1  # the table still holds the fingerprint of the word as it was
            lexicon.encode_objects([b"w" * length], ids)
            assert ids[0] == 1


@given(wild(4), wild(2), wild(3), st.none() | st.lists(st.integers(-2, 4), max_size=5), st.data())
def test_wild_offsets_never_reach_outside_the_buffers(loops, words, starts, runs, indices, data):
    lexicon = loops.Lexicon(1, 9, loops.Words(b""), np.zeros(1, np.uint64).data)
    indices = None if indices is None else np.array(indices, np.int32).data
    chunks = [loops.Words(b"0123456789", words.data, None, indices)] * data.draw(st.integers(1, 2))
    bounds, memory = data.draw(wild(len(chunks) + 1)), np.full(20, -7, np.int64)
    arguments = bounds.data, starts.data, runs.data, array([0, 0, 0]), memory[5:15]
    if lexicon.encode_runs(chunks, *arguments) == 1:
        assert all(0 <= value <= 9 for value in memory[5 + runs[0] : 5 + runs[-1]])
    assert (memory[:5] == -7).all() and (memory[15:] == -7).all()

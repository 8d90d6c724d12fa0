"""What the encoders are documented to do, in plain Python."""

import math

import numpy as np
from farmhash import fingerprint64


def spelled(word):
    return word if isinstance(word, bytes) else str(word).encode()


def hashed(size, reserved=1):
    return lambda word: reserved + fingerprint64(spelled(word)) % (size - reserved)


def looked_up(words, unknown=1):
    return lambda word: (
        1 + unknown + words.index(word) if word in words else hashed(1 + unknown)(word)
    )


def bucketed(edges):
    def reaches(number, edge):
        if number >= edge or not abs(edge) < 2**24 or not abs(number) < 2**25:
            return number >= edge
        alike = np.float32(edge).__eq__
        is_exact = any(x < edge and alike(np.float32(x)) for x in [math.ceil(edge) - 1, *near])
        return bool(alike(np.float32(number))) and not is_exact

    near = [edge for edge in edges if abs(edge) < 2**25]
    return lambda number: 0 if number != number else 1 + sum(reaches(number, e) for e in edges)


def encoded(rows, depth, id_of):
    if depth:
        return [encoded(row or [], depth - 1, id_of) for row in rows]
    return [0 if value is None else id_of(value) for value in rows]


def leaves(rows, depth):
    if depth:
        return [leaf for row in rows for leaf in leaves(row or [], depth - 1)]
    return [value for value in rows if value is not None]

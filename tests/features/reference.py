"""What the encoders are documented to do, in plain Python."""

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
    return lambda number: 0 if number != number else 1 + sum(edge <= number for edge in edges)


def encoded(rows, depth, id_of):
    if depth:
        return [encoded(row or [], depth - 1, id_of) for row in rows]
    return [0 if value is None else id_of(value) for value in rows]


def leaves(rows, depth):
    if depth:
        return [leaf for row in rows for leaf in leaves(row or [], depth - 1)]
    return [value for value in rows if value is not None]

# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
# cython: initializedcheck=False, cdivision=True
"""Loops that turn words into ids. Their C types are in ``words.pxd``.

A word is a string of bytes. Buffers come as memoryviews, whose items are Python's own ints when
this file is not compiled. Those do not wrap round at 64 bits, hence each ``& WRAP``.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cython import nogil
else:
    from contextlib import nullcontext as nogil

WRAP = 0xFFFFFFFFFFFFFFFF
K0 = 0xC3A5C85C97CB3127
K1 = 0xB492B66FBE98F273
K2 = 0x9AE16A3B2F90404F


class Words:
    """Words in Arrow's layout: word i is ``data[offsets[i]:offsets[i + 1]]``, unless it is null.

    With `indices` these words are a dictionary, in which item i is word ``indices[i]``, or null
    for -1. Their ids are then kept in a memo, from its entry `memo_start` on.
    """

    def __init__(
        self,
        data: Any,
        offsets: Any = None,
        nulls: Any = None,
        indices: Any = None,
        memo_start: int = 0,
    ) -> None:
        self.data, self.nulls, self.indices, self.memo_start = data, nulls, indices, memo_start
        self.narrow = offsets if offsets is not None and offsets.itemsize == 4 else None
        self.wide = offsets if self.narrow is None else None
        self.count = 0 if offsets is None else len(offsets) - 1
        if nulls is not None and len(nulls) != self.count:
            raise ValueError("There must be a flag for each word.")

    def start(self, word: int) -> int:
        if self.narrow is not None:
            return self.narrow[word]  # type: ignore[no-any-return]
        return self.wide[word]  # type: ignore[index, no-any-return]

    def fetch(self, first: int, count: int) -> None:
        """Read a little of a run. The processor then fetches many runs side by side."""
        if self.indices is not None:
            self.seen = self.indices[first] if 0 <= first < len(self.indices) else 0
        elif 0 <= first < first + count <= self.count:
            start, stop = self.start(first), self.start(first + count)
            if 0 <= start <= stop < len(self.data):  # a compiler drops reads that are not stored
                self.seen = self.data[start] | self.data[(start + stop) >> 1] | self.data[stop]

    def read32(self, at: int) -> int:
        """Four bytes as a little-endian number."""
        first: int = self.data[at]
        second: int = self.data[at + 1]
        third: int = self.data[at + 2]
        fourth: int = self.data[at + 3]
        return first | second << 8 | third << 16 | fourth << 24

    def read64(self, at: int) -> int:
        return self.read32(at) | self.read32(at + 4) << 32


def fingerprint(text: Words, start: int, length: int) -> int:
    """FarmHash's Fingerprint64 of some bytes, which the caller knows to be within `text`."""
    if length > 16:
        return _of_long(text, start, length) if length > 64 else _of_medium(text, start, length)
    stop = start + length
    factor = K2 + 2 * length
    if length >= 8:
        head, tail = (text.read64(start) + K2) & WRAP, text.read64(stop - 8)
        left, right = _rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor
        return _mix(left, right, factor)
    if length >= 4:
        return _mix(length + (text.read32(start) << 3), text.read32(stop - 4), factor)
    if length == 0:
        return K2
    left = text.data[start] + (text.data[start + length // 2] << 8)
    right = length + (text.data[stop - 1] << 2)
    return (_fold(left * K2 ^ right * K0) * K2) & WRAP


def _of_medium(text: Words, start: int, length: int) -> int:
    """From 17 to 64 bytes: the first and last 16, and then the 16 next to each of those."""
    stop = start + length
    factor = K2 + 2 * length
    head = text.read64(start) * (K1 if length <= 32 else K2)
    second, tail = text.read64(start + 8), text.read64(stop - 8) * factor
    left = _rotate(head + second, 43) + _rotate(tail, 30) + text.read64(stop - 16) * K2
    outer = _mix(left, head + _rotate(second + K2, 18) + tail, factor)
    if length <= 32:
        return outer
    third, fourth = text.read64(start + 16) * factor, text.read64(start + 24)
    tail = (left + text.read64(stop - 32)) * factor
    left = _rotate(third + fourth, 43) + _rotate(tail, 30)
    left += (outer + text.read64(stop - 24)) * factor
    return _mix(left, third + _rotate(fourth + head, 18) + tail, factor)


def _of_long(text: Words, start: int, length: int) -> int:
    """Stir blocks of 64 bytes into seven numbers. The last block overlaps the one before it."""
    x, y = 81 * K2 + text.read64(start), 81 * K1 + 113
    z = _fold(y * K2 + 113) * K2
    v0 = v1 = w0 = w1 = 0
    factor, weight = K1, 1
    blocks = (length + 63) // 64
    for block in range(blocks):
        at = start + 64 * block
        if block == blocks - 1:
            at = start + length - 64
            factor, weight = K1 + 2 * (z & 255), 9
            w0 += (length - 1) & 63
            v0 += w0
            w0 += v0
        x = _rotate(x + y + v0 + text.read64(at + 8), 37) * factor ^ w1 * weight
        y = _rotate(y + v1 + text.read64(at + 48), 42) * factor
        y += v0 * weight + text.read64(at + 40)
        z = _rotate(z + w0, 33) * factor
        v0, v1 = _stir(text, at, v1 * factor, x + w0)
        w0, w1 = _stir(text, at + 32, z + w1, y + text.read64(at + 16))
        x, z = z, x
    return _mix(_mix(v0, w0, factor) + _fold(y) * K0 + z, _mix(v1, w1, factor) + x, factor)


def _stir(text: Words, at: int, first: int, second: int) -> tuple[int, int]:
    """Two numbers from two others and 32 bytes."""
    head, tail = first + text.read64(at), text.read64(at + 24)
    total = head + text.read64(at + 8) + text.read64(at + 16)
    stirred = _rotate(second + head + tail, 21) + _rotate(total, 44) + head
    return (total + tail) & WRAP, stirred & WRAP


def _mix(left: int, right: int, factor: int) -> int:
    return (_fold((right ^ _fold((left ^ right) * factor)) * factor) * factor) & WRAP


def _fold(number: int) -> int:
    number &= WRAP
    return number ^ number >> 47


def _rotate(number: int, bits: int) -> int:
    number &= WRAP
    return (number >> bits | number << 64 - bits) & WRAP


class Lexicon:
    """Gives each word an id: `buckets` ids from `reserved` on go by hash, and `known` words follow.

    A word that is not known, where there are no buckets, gets -1.

    `slots` is a zeroed hash table, whose size is a power of two above the number of known words.
    A slot holds the top half of a word's fingerprint, and in its other half the word's number + 1.
    """

    def __init__(self, reserved: int, buckets: int, known: Words, slots: Any) -> None:
        self.reserved, self.buckets, self.known, self.slots = reserved, buckets, known, slots
        self.mask = len(slots) - 1

    def learn(self) -> int:
        """Fill the table. Returns the number of the first word that comes twice, or -1."""
        for word in range(self.known.count):
            start = self.known.start(word)
            length = self.known.start(word + 1) - start
            digest = fingerprint(self.known, start, length)
            slot = self.find(self.known, start, length, digest)
            if self.slots[slot]:
                return word
            self.slots[slot] = (digest >> 32 << 32) + word + 1
        return -1

    def find(self, text: Words, start: int, length: int, digest: int) -> int:
        """The slot that holds a word, or else the empty one that would."""
        slot = digest & self.mask
        while self.slots[slot]:
            entry = self.slots[slot]
            if entry >> 32 == digest >> 32:
                word = (entry & WRAP >> 32) - 1
                own = self.known.start(word)
                is_as_long = self.known.start(word + 1) - own == length
                if is_as_long and _are_same(text, start, self.known, own, length):
                    break
            slot = (slot + 1) & self.mask
        return slot

    def id_of(self, text: Words, start: int, length: int) -> int:
        digest = fingerprint(text, start, length)
        if self.mask:
            entry: int = self.slots[self.find(text, start, length, digest)]
            if entry:
                return self.reserved + self.buckets + (entry & WRAP >> 32) - 1
        if not self.buckets:
            return -1
        return self.reserved + digest % self.buckets

    def encode_objects(self, objects: list[Any], out: Any) -> int:
        """Write the ids of Python's values. Returns how many come before the first without one."""
        spelled = spell(objects)
        text = Words.__new__(Words)  # which spares a request a call for each field
        text.data = b"".join(spelled)
        start = 0
        count = min(len(spelled), len(out))
        for position in range(count):
            length = len(spelled[position])
            if length == 0 and objects[position] is None:
                out[position] = 0
                continue
            out[position] = self.id_of(text, start, length)
            if out[position] < 0:
                return position
            start += length
        return count

    def encode_integers(self, bits: Any, is_signed: bool, out: Any) -> bool:
        """Write the ids of the decimal digits of 64-bit integers. False at one that has none."""
        digits: Any = bytearray(20)
        text = Words(digits)
        with nogil(True):
            for position in range(min(len(bits), len(out))):
                number = bits[position]
                is_negative = is_signed and number >> 63 == 1
                if is_negative:
                    number = WRAP - number + 1
                start = 20
                while number or start == 20:
                    start -= 1
                    digits[start] = ord("0") + number % 10
                    number //= 10
                if is_negative:
                    start -= 1
                    digits[start] = ord("-")
                out[position] = self.id_of(text, start, 20 - start)
                if out[position] < 0:
                    return False
        return True

    def encode_runs(
        self, chunks: list[Words], bounds: Any, starts: Any, offsets: Any, memo: Any, out: Any
    ) -> int:
        """Write the ids of runs of items, where chunk i begins at item ``bounds[i]``.

        Run i begins at item ``starts[i]``, and goes to ``out[offsets[i]:offsets[i + 1]]``. `memo`
        has the id + 1 of each word of a dictionary that has been seen. Returns 1, or 0 at a word
        that has no id, or -1 at a bad offset.
        """
        runs = len(starts)
        if len(offsets) != runs + 1 or len(bounds) != len(chunks) + 1 or not chunks:
            return -1
        if len(chunks) == 1:  # a list cannot be read without the lock
            text = chunks[0]
            with nogil(True):
                for run in range(runs):
                    for ahead in range(run, min(run + 64, runs) if run % 64 == 0 else 0):
                        text.fetch(starts[ahead], offsets[ahead + 1] - offsets[ahead])
                    done = self.encode_run(text, starts[run], offsets, run, memo, out)
                    if done < 1:
                        return done
            return 1
        for run in range(runs):
            for ahead in range(run, min(run + 64, runs) if run % 64 == 0 else 0):
                which = _last_at_most(bounds, starts[ahead])
                text = chunks[which]
                text.fetch(starts[ahead] - bounds[which], offsets[ahead + 1] - offsets[ahead])
            which = _last_at_most(bounds, starts[run])
            text = chunks[which]
            done = self.encode_run(text, starts[run] - bounds[which], offsets, run, memo, out)
            if done < 1:
                return done
        return 1

    def encode_run(
        self, text: Words, first: int, offsets: Any, run: int, memo: Any, out: Any
    ) -> int:
        target, items = offsets[run], text.count if text.indices is None else len(text.indices)
        if not 0 <= target <= offsets[run + 1] <= len(out):
            return -1
        count = offsets[run + 1] - target
        if count and not 0 <= first <= items - count:
            return -1
        if text.indices is None and text.nulls is None:
            return self.encode_words(text, first, count, out, target)
        if text.indices is not None and not 0 <= text.memo_start <= len(memo) - text.count:
            return -1
        for item in range(count):
            word = first + item if text.indices is None else text.indices[first + item]
            if not -1 <= word < text.count:
                return -1
            if word < 0 or (text.nulls is not None and text.nulls[word]):
                out[target + item] = 0
            elif text.indices is not None and memo[text.memo_start + word]:
                out[target + item] = memo[text.memo_start + word] - 1
            else:
                done = self.encode_words(text, word, 1, out, target + item)
                if done < 1:
                    return done
                if text.indices is not None:
                    memo[text.memo_start + word] = out[target + item] + 1
        return 1

    def encode_words(self, text: Words, first: int, count: int, out: Any, target: int) -> int:
        size = len(text.data)
        start = text.start(first) if count else 0
        if start < 0:
            return -1
        for word in range(count):
            stop = text.start(first + word + 1)
            if not start <= stop <= size:
                return -1
            found = self.id_of(text, start, stop - start)
            if found < 0:
                return 0
            out[target + word], start = found, stop
        return 1


def _last_at_most(bounds: Any, item: int) -> int:
    which, span = 0, len(bounds) - 1
    while span > 1:
        half = span // 2
        which += half if bounds[which + half] <= item else 0
        span -= half
    return which


def _are_same(text: Words, start: int, other: Words, other_start: int, length: int) -> bool:
    difference = 0
    if length < 8:
        for at in range(length):
            difference |= text.data[start + at] ^ other.data[other_start + at]
        return difference == 0
    for at in range(0, length - 8, 8):
        difference |= text.read64(start + at) ^ other.read64(other_start + at)
    at = length - 8
    return difference == 0 and text.read64(start + at) == other.read64(other_start + at)


def spell(objects: list[Any]) -> list[bytes]:
    """The bytes of each text, bytes or int, and none for None. It stops at anything else."""
    spelled = []
    try:
        for value in objects:
            if isinstance(value, str):
                spelled.append(str.encode(value))
            elif value is None:
                spelled.append(b"")
            elif isinstance(value, (bytes, bytearray)):
                spelled.append(bytes(value))
            elif isinstance(value, int) and not isinstance(value, bool):
                spelled.append(b"%d" % value)
            else:
                break
    except UnicodeEncodeError:  # text with half of a surrogate pair
        pass
    return spelled


def flatten(rows: list[Any], most_levels: int) -> tuple[list[Any], list[list[int]]]:
    """The items of nested lists, and the offsets of each level. None among lists is an empty one.

    It stops at the first level that has anything but lists, tuples and None.
    """
    axes: list[list[int]] = []
    while len(axes) < most_levels:
        items: list[Any] = []
        offsets = [0]
        has_lists = False
        for node in rows:
            if type(node) is list or type(node) is tuple:
                items.extend(node)
                has_lists = True
            elif node is not None:
                return rows, axes
            offsets.append(len(items))
        if not has_lists:
            break
        axes.append(offsets)
        rows = items
    return rows, axes

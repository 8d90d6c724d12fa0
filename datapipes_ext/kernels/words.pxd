import cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

cdef uint64_t WRAP, K0, K1, K2

@cython.final
@cython.no_gc
cdef class Words:
    cdef const uint8_t[::1] data, nulls
    cdef const int32_t[::1] narrow, indices
    cdef const int64_t[::1] wide
    cdef int64_t count, memo_start, seen

    cdef inline int64_t start(self, int64_t word) noexcept nogil

    @cython.locals(start=int64_t, stop=int64_t)
    cdef inline void fetch(self, int64_t first, int64_t count) noexcept nogil

    @cython.locals(first=uint32_t, second=uint32_t, third=uint32_t, fourth=uint32_t)
    cdef inline uint64_t read32(self, int64_t at) noexcept nogil

    cdef inline uint64_t read64(self, int64_t at) noexcept nogil

@cython.locals(
    stop=int64_t, factor=uint64_t, head=uint64_t, tail=uint64_t, left=uint64_t, right=uint64_t,
)
cdef uint64_t fingerprint(Words text, int64_t start, int64_t length) noexcept nogil

@cython.locals(
    stop=int64_t, factor=uint64_t, head=uint64_t, second=uint64_t, third=uint64_t,
    fourth=uint64_t, tail=uint64_t, left=uint64_t, outer=uint64_t,
)
cdef uint64_t _of_medium(Words text, int64_t start, int64_t length) noexcept nogil

@cython.locals(
    x=uint64_t, y=uint64_t, z=uint64_t, v0=uint64_t, v1=uint64_t, w0=uint64_t, w1=uint64_t,
    factor=uint64_t, weight=uint64_t, blocks=int64_t, block=int64_t, at=int64_t,
)
cdef uint64_t _of_long(Words text, int64_t start, int64_t length) noexcept nogil

@cython.locals(head=uint64_t, tail=uint64_t, total=uint64_t, stirred=uint64_t)
cdef (uint64_t, uint64_t) _stir(
    Words text, int64_t at, uint64_t first, uint64_t second,
) noexcept nogil

cdef uint64_t _mix(uint64_t left, uint64_t right, uint64_t factor) noexcept nogil
cdef uint64_t _fold(uint64_t number) noexcept nogil
cdef uint64_t _rotate(uint64_t number, int bits) noexcept nogil

@cython.final
@cython.no_gc
cdef class Lexicon:
    cdef uint64_t reserved, buckets, mask
    cdef Words known
    cdef uint64_t[::1] slots

    @cython.locals(word=int64_t, start=int64_t, length=int64_t, digest=uint64_t, slot=uint64_t)
    cpdef int64_t learn(self) except -2

    @cython.locals(slot=uint64_t, entry=uint64_t, word=int64_t, own=int64_t, is_as_long=bint)
    cdef inline uint64_t find(
        self, Words text, int64_t start, int64_t length, uint64_t digest,
    ) noexcept nogil

    @cython.locals(digest=uint64_t, entry=uint64_t)
    cdef inline int64_t id_of(self, Words text, int64_t start, int64_t length) noexcept nogil

    @cython.locals(
        spelled=list, text=Words, start=int64_t, length=int64_t, count=Py_ssize_t,
        position=Py_ssize_t,
    )
    cpdef Py_ssize_t encode_objects(self, list objects, int64_t[::1] out) except -1

    @cython.locals(
        digits=uint8_t[::1], text=Words, position=Py_ssize_t, number=uint64_t, is_negative=bint,
        start=int64_t,
    )
    cpdef bint encode_integers(
        self, const uint64_t[::1] bits, bint is_signed, int64_t[::1] out,
    ) except -1

    @cython.locals(
        text=Words, runs=Py_ssize_t, run=Py_ssize_t, ahead=Py_ssize_t, which=Py_ssize_t,
        done=int,
    )
    cpdef int encode_runs(
        self, list chunks, const int64_t[::1] bounds, const int64_t[::1] starts,
        const int64_t[::1] offsets, int64_t[::1] memo, int64_t[::1] out,
    ) except -2

    @cython.locals(
        items=int64_t, target=int64_t, count=int64_t, item=int64_t, word=int64_t, done=int,
    )
    cdef inline int encode_run(
        self, Words text, int64_t first, const int64_t[::1] offsets, Py_ssize_t run,
        int64_t[::1] memo, int64_t[::1] out,
    ) noexcept nogil

    @cython.locals(size=int64_t, start=int64_t, stop=int64_t, word=int64_t, found=int64_t)
    cdef inline int encode_words(
        self, Words text, int64_t first, int64_t count, int64_t[::1] out, int64_t target,
    ) noexcept nogil

@cython.locals(which=Py_ssize_t, span=Py_ssize_t, half=Py_ssize_t)
cdef Py_ssize_t _last_at_most(const int64_t[::1] bounds, int64_t item) noexcept

@cython.locals(difference=uint64_t, at=int64_t)
cdef bint _are_same(
    Words text, int64_t start, Words other, int64_t other_start, int64_t length,
) noexcept nogil

@cython.locals(spelled=list)
cpdef list spell(list objects)

@cython.locals(axes=list, items=list, offsets=list, has_lists=bint)
cpdef tuple flatten(list rows, Py_ssize_t most_levels)

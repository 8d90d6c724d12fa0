import cython
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t

ctypedef fused token:
    int64_t
    int32_t
    uint32_t
    uint16_t

cdef int64_t _PAIRS_TRIED

@cython.locals(rows=Py_ssize_t, used=int64_t, size=int64_t, room=int64_t)
cpdef Py_ssize_t fill_rows(
    int64_t[::1] counts, int64_t[::1] below, int64_t length, const int64_t[::1] wishes,
    int64_t[::1] slots, int64_t[::1] offsets,
) except -1

@cython.locals(size=int64_t)
cdef inline int64_t _longest(int64_t[::1] below, int64_t limit) noexcept

cdef inline void _take(int64_t[::1] counts, int64_t[::1] below, int64_t size) noexcept

@cython.locals(size=int64_t, longest=int64_t, _=int64_t)
cdef int64_t _best_next(int64_t[::1] counts, int64_t[::1] below, int64_t room) noexcept

@cython.locals(enough=bint, slot=int64_t)
cdef bint _repeat(
    int64_t[::1] counts, int64_t[::1] below, int64_t[::1] slots, int64_t start, int64_t stop,
) noexcept

@cython.locals(document=Py_ssize_t, slot=Py_ssize_t, size=int64_t, chosen=int64_t, top=int64_t)
cpdef deal(
    const int64_t[::1] sizes, const int64_t[::1] ends, int64_t[::1] cursors,
    const uint32_t[::1] draws, int64_t[::1] piles, int64_t[::1] slots,
)

@cython.locals(read=Py_ssize_t, count=Py_ssize_t, part=Py_ssize_t, at=Py_ssize_t, shift=int64_t)
cpdef Py_ssize_t chain_offsets(int64_t[::1] offsets, const int64_t[::1] sizes) except -1

@cython.locals(count=Py_ssize_t, row=Py_ssize_t, document=int64_t, cell=int64_t, end=int64_t)
cpdef Py_ssize_t mark_segments(
    const int64_t[::1] rows, const int64_t[::1] documents, int64_t length, int64_t longest,
    int32_t[::1] bounds, int64_t[::1] starts,
) except? -1

@cython.locals(segment=Py_ssize_t, row=int64_t, start=int64_t, size=int64_t, cell=int64_t)
cpdef number_cells(
    const int32_t[::1] bounds, int64_t first, int64_t[:, ::1] positions, int32_t[:, ::1] segments,
)

@cython.locals(length=Py_ssize_t, row=Py_ssize_t, start=int64_t, size=int64_t, cell=int64_t)
cpdef widen_rows(
    const token[::1] tokens, const int64_t[::1] starts, int64_t fill, const int32_t[::1] filled,
    int64_t[:, ::1] out,
)

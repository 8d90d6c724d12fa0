import cython
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef int64_t _MOST_BYTES

@cython.final
@cython.no_gc
cdef class Piece:
    cdef const uint8_t[::1] data
    cdef const int32_t[::1] narrow
    cdef const int64_t[::1] wide
    cdef bint is_wide
    cdef int64_t lowest, highest, first_item

@cython.final
cdef class Directory:
    cdef readonly const int64_t[::1] firsts
    cdef const int64_t[::1] table
    cdef int shift

    @cython.locals(which=Py_ssize_t, span=Py_ssize_t, half=Py_ssize_t)
    cdef Py_ssize_t find(self, int64_t position) noexcept

@cython.final
cdef class Runs:
    cdef readonly list arrays
    cdef readonly int64_t count, items
    cdef int64_t seen
    cdef list pieces
    cdef Directory directory

    @cython.locals(
        piece=Piece, pieces=Py_ssize_t, which=Py_ssize_t, index=Py_ssize_t, run=int64_t,
        start=int64_t, stop=int64_t, length=int64_t, total=int64_t, longest=int64_t,
    )
    cpdef int64_t choose(
        self, const int64_t[::1] chosen, int64_t limit, bint tail, int64_t[::1] starts,
        int64_t[::1] kept,
    ) except -2

    @cython.locals(index=Py_ssize_t, run=int64_t, seen=int64_t)
    cdef void _touch(self, Piece piece, const int64_t[::1] chosen) noexcept

@cython.final
cdef class Chunks:
    cdef readonly list arrays
    cdef readonly object dtype
    cdef readonly tuple dense
    cdef readonly int64_t count, cells, width
    cdef uint8_t seen
    cdef list pieces
    cdef readonly Directory directory

    @cython.locals(
        piece=Piece, pieces=Py_ssize_t, which=Py_ssize_t, count=Py_ssize_t, index=Py_ssize_t,
        width=int64_t, room=int64_t, start=int64_t, target=int64_t, length=int64_t,
        first=Py_ssize_t, last=Py_ssize_t, spare=int64_t, done=int64_t,
    )
    cpdef bint copy(
        self, const int64_t[::1] starts, const int64_t[::1] offsets, const int64_t[::1] targets,
        uint8_t[::1] out, const uint8_t[::1] gap=*,
    ) except -1

    @cython.locals(
        piece=Piece, pieces=Py_ssize_t, which=Py_ssize_t, index=Py_ssize_t, start=int64_t,
        stop=int64_t, seen=uint8_t,
    )
    cdef void _touch(
        self, const int64_t[::1] starts, const int64_t[::1] offsets, Py_ssize_t first,
        Py_ssize_t last,
    ) except *

cdef object _in_order(object array)

@cython.locals(index=Py_ssize_t)
cdef bint _are_consecutive(const int64_t[::1] rows) noexcept

@cython.locals(at=int64_t)
cdef void _copy(
    const uint8_t[::1] source, int64_t start, uint8_t[::1] out, int64_t target, int64_t length,
) noexcept

@cython.final
cdef class Rule:
    cdef Py_ssize_t index
    cdef int64_t limit, length, multiple, most_cells
    cdef bint tail, left, pads, keeps_nulls, masks, is_plain
    cdef object padding, null, dtype, bounds
    cdef const uint8_t[::1] gap

cdef Rule _AS_IT_IS

@cython.final
cdef class Gatherer:
    cdef object given, offsets
    cdef const int64_t[::1] rows
    cdef int64_t[::1] starts, kept, targets
    cdef int64_t cells
    cdef bint is_run

    cdef void _make_work_arrays(self) except *

    @cython.locals(axes=list, offsets=list, runs=Runs, longest=int64_t, shape=tuple)
    cpdef tuple gather(self, object column, Rule rule)

    @cython.locals(count=Py_ssize_t, index=Py_ssize_t, size=int64_t, target=int64_t)
    cdef tuple _place(self, int64_t longest, Rule rule, Chunks chunks)

    cdef object _copied(self, Chunks chunks, tuple shape, Rule rule)

    @cython.locals(cells=uint8_t[::1], memory=object, index=Py_ssize_t, target=int64_t, cell=int64_t)
    cdef object _mask(self, tuple shape)

    @cython.locals(
        count=Py_ssize_t, index=Py_ssize_t, which=Py_ssize_t, start=int64_t, is_whole=bint,
    )
    cdef object _taken(self, Chunks chunks)

@cython.locals(unfinished=list, gatherer=Gatherer, rule=Rule, gathered=tuple)
cpdef list gather_columns(list rules, list columns, object finish)

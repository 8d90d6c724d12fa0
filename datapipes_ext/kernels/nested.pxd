import cython
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t

ctypedef fused number:
    int64_t
    float
    double
    int32_t
    int16_t
    int8_t
    uint8_t

@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Level:
    cdef Py_ssize_t limit, longest, count, size
    cdef bint tail, left
    cdef Level inner

    @cython.locals(axis=Level)
    cdef Level fresh(self)

cdef class Walk

@cython.final
cdef class Ruler:
    cdef bint padded
    cdef double budget, most_objects
    cdef Level root

    @cython.locals(walk=Walk, axis=Level, shape=list, cells=double)
    cpdef Walk measure(self, list rows)

@cython.final
@cython.no_gc
cdef class Walk:
    cdef readonly bint complete, too_large
    cdef readonly tuple shape
    cdef readonly Py_ssize_t count
    cdef readonly double cells
    cdef bint padded, found_kind
    cdef Py_ssize_t cursor, filled, objects
    cdef Ruler ruler
    cdef list rows
    cdef Level root

    @cython.locals(items=list)
    cpdef list items(self, Py_ssize_t depth)

    @cython.locals(
        rows=list, axis=Level, index=Py_ssize_t, length=Py_ssize_t, total=int64_t, is_list=bint,
    )
    cpdef bint write_offsets(self, Py_ssize_t depth, int64_t[::1] offsets) except -1

@cython.final
cdef class Writer:
    cdef object dtype, fill, kind, null
    cdef int64_t lowest, highest
    cdef double largest
    cdef int code
    cdef bint whole, fills_zeros

    @cython.locals(size=Py_ssize_t, is_zeroed=bint, is_whole=bint)
    cpdef object write(self, Walk walk, tuple shape)

    @cython.locals(
        int64s=int64_t[::1], float32s=float[::1], float64s=double[::1], int32s=int32_t[::1],
        int16s=int16_t[::1], int8s=int8_t[::1], uint8s=uint8_t[::1],
    )
    cdef object _write_flat(self, Walk walk, object out)

@cython.locals(index=Py_ssize_t, length=Py_ssize_t, first=Py_ssize_t, row=list)
cdef bint _measure(Walk walk, Level axis, list rows, Py_ssize_t start, Py_ssize_t stop) except -1

@cython.locals(cells=double)
cdef double _padded_cells(Level axis) noexcept

cdef inline Py_ssize_t _list_length(list row) except -2

cdef inline Py_ssize_t _length(object node) except -2

cdef inline list _as_list(object node, Level axis)

@cython.locals(index=Py_ssize_t, row=list, length=Py_ssize_t, first=Py_ssize_t, at=Py_ssize_t)
cdef void _collect(
    Level axis, list rows, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t depth, list items,
) except *

@cython.locals(size=Py_ssize_t, index=Py_ssize_t)
cdef Py_ssize_t _set_sizes(Level axis, tuple shape) except? -2

@cython.locals(fill=number, gap=Py_ssize_t)
cdef object _write_all(Writer writer, Walk walk, number[::1] out)

@cython.locals(
    index=Py_ssize_t, length=Py_ssize_t, row=list, at=Py_ssize_t, cell=Py_ssize_t,
    ahead=Py_ssize_t, gap=Py_ssize_t, end=Py_ssize_t, first=Py_ssize_t,
)
cdef object _write(
    Writer writer, Walk walk, Level axis, list rows, Py_ssize_t start, Py_ssize_t stop,
    number[::1] out, Py_ssize_t origin, number fill,
)

@cython.locals(at=Py_ssize_t, integer=Py_ssize_t)
cdef inline Py_ssize_t _write_ints(
    list row, Py_ssize_t start, Py_ssize_t stop, number[::1] out, Py_ssize_t shift,
    int64_t lowest, int64_t highest,
) except -1

@cython.locals(at=Py_ssize_t, real=double)
cdef inline Py_ssize_t _write_floats(
    list row, Py_ssize_t start, Py_ssize_t stop, number[::1] out, Py_ssize_t shift, double largest,
) except -1

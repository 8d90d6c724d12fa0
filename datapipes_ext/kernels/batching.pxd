import cython
from libc.stdint cimport int64_t, uint8_t

@cython.locals(
    rows=Py_ssize_t, axes=Py_ssize_t, count=Py_ssize_t, size=Py_ssize_t, row=Py_ssize_t,
    axis=Py_ssize_t, cells=double, product=double,
)
cpdef Py_ssize_t split_by_cells(
    const double[:, ::1] extents, const uint8_t[::1] ends_field, double max_cells,
    Py_ssize_t max_rows, double[::1] longest, int64_t[::1] offsets,
) except -2

cdef class Chunk:
    cdef const uint8_t[::1] data

@cython.locals(
    chunk=Chunk, count=Py_ssize_t, index=Py_ssize_t, which=Py_ssize_t, span=Py_ssize_t,
    half=Py_ssize_t, room=int64_t, target=int64_t, start=int64_t, length=int64_t,
)
cpdef bint copy_from_chunks(
    list chunks, const int64_t[::1] bounds, const int64_t[::1] starts, const int64_t[::1] offsets,
    uint8_t[::1] out, const int64_t[::1] targets, int64_t width,
) except -1

@cython.locals(at=int64_t)
cdef void _copy(
    const uint8_t[::1] source, int64_t start, uint8_t[::1] out, int64_t target, int64_t length,
) noexcept

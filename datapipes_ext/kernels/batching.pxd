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

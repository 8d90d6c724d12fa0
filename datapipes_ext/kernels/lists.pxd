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

@cython.locals(row=list, index=Py_ssize_t, length=Py_ssize_t, total=Py_ssize_t, longest=Py_ssize_t)
cpdef Py_ssize_t measure(list nodes, int64_t[::1] offsets) except -2

@cython.locals(items=list, row=list)
cpdef list flatten(list rows)

@cython.locals(columns=list, column=list, index=Py_ssize_t)
cpdef list read_fields(list rows, type cls, list keys)

@cython.locals(rows=list, row=list, index=Py_ssize_t, start=int64_t, length=int64_t, at=int64_t)
cpdef list split_numbers(const number[::1] values, const int64_t[::1] offsets)

@cython.locals(index=Py_ssize_t, axis=Py_ssize_t, rank=Py_ssize_t)
cpdef bint read_shapes(list arrays, int64_t[:, ::1] shapes) except -1

@cython.locals(
    row=list, fill=number, size=Py_ssize_t, filled=Py_ssize_t,
    index=Py_ssize_t, cell=Py_ssize_t, ahead=Py_ssize_t, gap=Py_ssize_t, length=Py_ssize_t,
    start=Py_ssize_t, stop=Py_ssize_t, at=Py_ssize_t,
)
cpdef object write_numbers(
    list rows, const int64_t[::1] offsets, Py_ssize_t limit, bint tail,
    const int64_t[::1] targets, number[::1] out, object padding, object null,
    int64_t lowest, int64_t highest, double largest,
)

@cython.locals(at=Py_ssize_t, integer=Py_ssize_t)
cdef Py_ssize_t _write_ints(
    list row, Py_ssize_t start, Py_ssize_t stop, number[::1] out, Py_ssize_t shift,
    int64_t lowest, int64_t highest,
) except -1

@cython.locals(at=Py_ssize_t, real=double)
cdef Py_ssize_t _write_floats(
    list row, Py_ssize_t start, Py_ssize_t stop, number[::1] out, Py_ssize_t shift, double largest,
) except -1

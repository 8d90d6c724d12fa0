import cython
from libc.stdint cimport int32_t, int64_t, uint8_t

ctypedef fused number:
    float
    double
    int64_t
    int32_t
    uint8_t

ctypedef fused integer:
    int64_t
    int32_t
    uint8_t

ctypedef fused real:
    float
    double

@cython.locals(
    empties=Py_ssize_t,
    size=Py_ssize_t, run=Py_ssize_t, first=int64_t, last=int64_t, stop=int64_t, at=int64_t,
    total=int64_t, before=int64_t, totals=int64_t[::1],
)
cpdef Py_ssize_t sum_integers(
    const integer[::1] values, const int64_t[::1] offsets, int64_t[::1] out,
) except -2

@cython.locals(
    empties=Py_ssize_t,
    size=Py_ssize_t, run=Py_ssize_t, at=int64_t, stop=int64_t, first=double, second=double,
    odd=int64_t, a=double, b=double, c=double, d=double, e=double, f=double, g=double, h=double,
)
cpdef Py_ssize_t sum_floats(
    const real[::1] values, const int64_t[::1] offsets, real[::1] out, bint divides,
) except -2

@cython.locals(
    empties=Py_ssize_t,
    size=Py_ssize_t, run=Py_ssize_t, start=int64_t, stop=int64_t, last=int64_t, at=int64_t,
    highest=number, one=number, two=number, three=number, four=number, probe=number,
)
cpdef Py_ssize_t max_runs(
    const number[::1] values, const int64_t[::1] offsets, number[::1] out,
) except -2

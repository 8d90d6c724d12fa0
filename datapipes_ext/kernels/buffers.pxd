import cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t

ctypedef fused word:
    int64_t
    int32_t
    int16_t
    uint8_t
    double complex

@cython.locals(count=Py_ssize_t, index=Py_ssize_t, longest=int64_t)
cpdef int64_t longest_run(const int64_t[::1] offsets, int64_t total) except -2

@cython.locals(
    count=Py_ssize_t, size=Py_ssize_t, index=Py_ssize_t, cell=int64_t, start=int64_t,
    length=int64_t, item=int64_t,
)
cpdef bint expand_runs(
    const int64_t[::1] starts, const int64_t[::1] offsets, int64_t scale, int64_t[::1] out,
) except -1

@cython.locals(
    fill=word, count=Py_ssize_t, index=Py_ssize_t, available=int64_t, done=int64_t, end=int64_t,
    filled=int64_t, start=int64_t, target=int64_t, length=int64_t, ahead=int64_t, cell=int64_t,
    step=int64_t,
)
cpdef bint copy_runs(
    const word[::1] source, const int64_t[::1] starts, const int64_t[::1] offsets,
    word[::1] out, const int64_t[::1] targets, int64_t width, object padding,
    Py_ssize_t first, Py_ssize_t last,
) except -1

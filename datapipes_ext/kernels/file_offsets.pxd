import cython
from libc.stdint cimport int64_t, uint8_t

cdef int _GUESSES

@cython.final
cdef class Index:
    cdef readonly int64_t rows, size
    cdef int64_t width, origin, unit, sequences
    cdef const uint8_t[::1] data

@cython.locals(first=int64_t, second=int64_t, third=int64_t, fourth=int64_t)
cdef int64_t _word(Index index, int64_t at) except? -2

@cython.locals(low=int64_t, high=int64_t)
cdef int64_t _read(Index index, int64_t at, int64_t width) except? -2

@cython.locals(start=int64_t, stop=int64_t, number=int64_t, count=int64_t, end=int64_t)
cdef int64_t _start(Index index, int64_t row, bint checks_length) except? -2

@cython.locals(which=Py_ssize_t, span=Py_ssize_t, half=Py_ssize_t)
cdef Py_ssize_t _owner(const int64_t[::1] bounds, int64_t value) noexcept

@cython.locals(
    at=Py_ssize_t, which=Py_ssize_t, index=Index, row=int64_t, start=int64_t, stop=int64_t,
)
cpdef Py_ssize_t locate_rows(
    list indexes, const int64_t[::1] first_rows, const int64_t[::1] first_items,
    const int64_t[:] rows, int64_t[::1] out,
) except -2

@cython.locals(
    at=Py_ssize_t, which=Py_ssize_t, index=Index, item=int64_t, low=int64_t, high=int64_t,
    begin=int64_t, end=int64_t, steps=int, share=double, ahead=int64_t, row=int64_t, start=int64_t,
)
cpdef Py_ssize_t find_rows(
    list indexes, const int64_t[::1] first_rows, const int64_t[::1] first_items,
    const int64_t[:] items, int64_t[::1] out,
) except -2

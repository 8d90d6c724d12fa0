import cython
from libc.stdint cimport int64_t, uint32_t

@cython.locals(
    bits=int64_t, low_bits=int64_t, low_mask=int64_t, high_mask=int64_t, at=Py_ssize_t,
    pair=Py_ssize_t, number=int64_t, high=int64_t, low=int64_t,
)
cpdef bint permute(int64_t[::1] numbers, int64_t size, const uint32_t[::1] keys) except -1

@cython.locals(mixed=int64_t)
cdef int64_t _scramble(int64_t half, int64_t key) noexcept

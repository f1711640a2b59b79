cimport numpy as cnp


cdef class Values:
    cdef readonly cnp.ndarray array
    cdef double low, high


cpdef int check_bounds(str op, tuple bounds, list arrays) except -1

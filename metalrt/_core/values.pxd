cimport numpy as cnp


cdef class Values:
    cdef readonly cnp.ndarray array
    cdef readonly double low
    cdef readonly double high

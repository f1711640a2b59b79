from libc.stdint cimport uint64_t

from metalrt._core.program cimport Program


cdef class PlanCache:
    cdef list programs

    cdef Program find(self, const uint64_t *key, size_t words)
    cdef int store(self, Program program) except -1

from libc.stdint cimport uint64_t


cdef struct Range:
    uint64_t low
    uint64_t high  # one past the last byte; equal to `low` for an argument that is no memory
    bint written


cdef struct RangeSet:
    Range *items  # sorted and disjoint
    size_t count
    size_t capacity


cdef class Hazards:
    cdef RangeSet reads
    cdef RangeSet writes

    cdef bint conflict(self, const Range *ranges, size_t count) noexcept
    cdef int add(self, const Range *ranges, size_t count) except -1
    cdef void clear(self) noexcept

from libc.stdint cimport uint32_t, uint64_t


cdef struct Range:
    uint64_t low
    uint64_t high  # one past the last byte; equal to `low` for an argument that is no memory
    bint written


cdef inline bint meet(Range first, Range second) noexcept:
    return first.low < second.high and second.low < first.high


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


# A power-of-two run of addresses. Its stages are the first open to a read, and to a write.
cdef struct Span:
    uint32_t halves[2]  # indices; 0 for a half that nothing has marked on its own
    uint32_t whole[2]  # by the ranges that cover all of it
    uint32_t part[2]  # by all the ranges that meet it


cdef class Timeline:
    cdef Span *spans
    cdef size_t count, capacity

    cdef uint32_t first_stage(self, const Range *ranges, size_t count) noexcept
    cdef int add(self, const Range *ranges, size_t count, uint32_t stage) except -1
    cdef uint32_t _first(self, Span *span, uint64_t start, uint64_t last, Range other) noexcept
    cdef void _mark(
        self, Span *span, uint64_t start, uint64_t last, Range new, uint32_t after
    ) noexcept

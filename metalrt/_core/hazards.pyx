"""The one rule for barriers, for eager calls and graphs alike.

Two dispatches conflict if a byte range that one writes meets a range that the other reads or
writes. A Hazards is the ranges of dispatches that may run together.
"""

from libc.stdlib cimport free, realloc
from libc.string cimport memmove


cdef size_t _first_ending_after(const RangeSet *ranges, uint64_t address) noexcept:
    cdef size_t low = 0, high = ranges.count, middle
    while low < high:
        middle = (low + high) // 2
        if ranges.items[middle].high > address:
            high = middle
        else:
            low = middle + 1
    return low


cdef bint _meets(const RangeSet *ranges, Range other) noexcept:
    cdef size_t index = _first_ending_after(ranges, other.low)
    return index < ranges.count and ranges.items[index].low < other.high


cdef int _insert(RangeSet *ranges, Range new) except -1:
    cdef Range *grown
    if ranges.count == ranges.capacity:
        grown = <Range *>realloc(ranges.items, (2 * ranges.capacity + 16) * sizeof(Range))
        if not grown:
            raise MemoryError
        ranges.items, ranges.capacity = grown, 2 * ranges.capacity + 16
    cdef size_t first = _first_ending_after(ranges, new.low), end = first
    while end < ranges.count and ranges.items[end].low < new.high:
        new.low = min(new.low, ranges.items[end].low)
        new.high = max(new.high, ranges.items[end].high)
        end += 1
    memmove(ranges.items + first + 1, ranges.items + end, (ranges.count - end) * sizeof(Range))
    ranges.items[first] = new
    ranges.count = ranges.count + 1 - (end - first)
    return 0


cdef class Hazards:
    def __dealloc__(self):
        free(self.reads.items)
        free(self.writes.items)

    cdef bint conflict(self, const Range *ranges, size_t count) noexcept:
        cdef size_t i
        for i in range(count):
            if ranges[i].low == ranges[i].high:
                continue
            if _meets(&self.writes, ranges[i]):
                return True
            if ranges[i].written and _meets(&self.reads, ranges[i]):
                return True
        return False

    cdef int add(self, const Range *ranges, size_t count) except -1:
        cdef size_t i
        for i in range(count):
            if ranges[i].low != ranges[i].high:
                _insert(&self.writes if ranges[i].written else &self.reads, ranges[i])
        return 0

    cdef void clear(self) noexcept:
        self.reads.count = self.writes.count = 0

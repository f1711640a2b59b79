"""The one rule for barriers, for eager calls and graphs alike.

Two dispatches conflict if a byte range that one writes meets a range that the other reads or
writes.
"""

cimport cython
from libc.stdint cimport UINT64_MAX
from libc.stdlib cimport free, realloc
from libc.string cimport memmove, memset

cdef size_t _SPANS_A_RANGE = 4 * 64  # at most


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


@cython.final
cdef class Hazards:
    """The ranges of dispatches that may run together."""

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

    cdef void clear(self) noexcept:
        self.reads.count = self.writes.count = 0


@cython.final
cdef class Timeline:
    """The last stage of a graph to read, and to write, each byte.

    It is a segment tree over the addresses, so a dispatch costs the same however long the graph is.
    """

    def __dealloc__(self):
        free(self.spans)

    cdef uint32_t first_stage(self, const Range *ranges, size_t count) noexcept:
        """The stage after the last one that conflicts with these ranges."""
        cdef uint32_t stage = 0
        cdef size_t i
        for i in range(count):
            if self.spans and ranges[i].low != ranges[i].high:
                stage = max(stage, self._first(self.spans, 0, UINT64_MAX, ranges[i]))
        return stage

    cdef int add(self, const Range *ranges, size_t count, uint32_t stage) except -1:
        cdef size_t i, needed = self.count + 1 + count * _SPANS_A_RANGE
        cdef Span *grown
        if needed > self.capacity:
            grown = <Span *>realloc(self.spans, 2 * needed * sizeof(Span))
            if not grown:
                raise MemoryError
            memset(grown + self.capacity, 0, (2 * needed - self.capacity) * sizeof(Span))
            self.spans, self.capacity = grown, 2 * needed
        for i in range(count):
            if ranges[i].low != ranges[i].high:
                self._mark(self.spans, 0, UINT64_MAX, ranges[i], stage + 1)

    cdef uint32_t _first(self, Span *span, uint64_t start, uint64_t last, Range other) noexcept:
        if other.low <= start and last < other.high:
            return span.part[other.written]
        cdef uint32_t stage = span.whole[other.written]
        cdef uint64_t middle = start + (last - start) // 2
        if span.halves[0] and other.low <= middle:
            stage = max(stage, self._first(self.spans + span.halves[0], start, middle, other))
        if span.halves[1] and other.high > middle + 1:
            stage = max(stage, self._first(self.spans + span.halves[1], middle + 1, last, other))
        return stage

    cdef void _mark(
        self, Span *span, uint64_t start, uint64_t last, Range new, uint32_t after
    ) noexcept:
        cdef bint covered = new.low <= start and last < new.high
        cdef int access, side
        for access in range(not new.written, 2):  # a read holds back only writes
            span.part[access] = max(span.part[access], after)
            if covered:
                span.whole[access] = max(span.whole[access], after)
        if covered:
            return
        cdef uint64_t middle = start + (last - start) // 2
        for side in range(new.low > middle, 1 + (new.high > middle + 1)):
            if not span.halves[side]:
                self.count += 1
                span.halves[side] = self.count
            if side:
                self._mark(self.spans + span.halves[1], middle + 1, last, new, after)
            else:
                self._mark(self.spans + span.halves[0], start, middle, new, after)

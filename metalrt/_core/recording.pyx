"""What a capture collects: dispatches in stages, and the memory that they use."""

cimport cython
from libc.string cimport memcpy

from metalrt._core.hazards cimport Range
from metalrt._core.sink cimport Work
from metalrt._core.view cimport range_of

import heapq

# Reuse can make an op wait for one that it does not depend on. So much new memory may spare that.
cdef size_t _OVERLAP_BYTES = 16 << 20


@cython.no_gc
cdef class Node:
    """A copy of one dispatch."""


cdef Node _copy_dispatch(const mrt_dispatch *dispatch, kernel):
    cdef Node node = Node()
    cdef mrt_argument *argument
    cdef size_t i
    node.kernel = kernel
    node.constants = []
    node.dispatch = dispatch[0]
    node.dispatch.arguments = node.arguments
    memcpy(node.arguments, dispatch.arguments, dispatch.argument_count * sizeof(mrt_argument))
    for i in range(dispatch.argument_count):
        argument = &node.arguments[i]
        if argument.bytes:
            constant = (<const char *>argument.bytes)[:argument.size]
            node.constants.append(constant)
            argument.bytes = <const char *>constant
    return node


@cython.final
cdef class Recording(Sink):
    """Puts each dispatch in the first stage after every one that it conflicts with.

    Every replay writes results and scratch before it reads them, so once nothing can name one of
    those, a later op may have its memory; hazards order the two. No other memory is reused, in
    either direction, since it may hold what the host has put there.
    """

    def __cinit__(self, Queue queue not None):
        self.queue = queue
        self.pool = queue.pool
        self.timeline = Timeline()
        self.stages, self.dying = [], []
        self.owners, self.watches, self.idle = {}, {}, {}

    cdef void expect(self, const View **arrays, int count, uint64_t written) noexcept:
        """Hears the arrays of a call before it allocates. `written` has a bit for each."""
        cdef Range touched
        cdef int i
        self.ready = self.fence
        for i in range(count):
            touched = range_of(arrays[i], written >> i & 1)
            self.ready = max(self.ready, self.timeline.first_stage(&touched, 1))

    cdef int admit(self, Memory memory, bint written) except -1:
        if memory.when_idle is not self.dying:
            memory.when_idle = None  # another thread's capture must not reuse what this one reads
        return self.follow(memory.watch, written)

    cdef int follow(self, watch, bint written) except -1:
        if watch is not None:
            self.watches[watch] = written or self.watches.get(watch, False)

    cdef Memory result(self, size_t size, bint private):
        cdef Memory memory = self._reused(size, private)
        if memory is None:
            memory = self.queue.allocate(size, private)
            memory.unwritten, memory.when_idle = True, self.dying
            self.hold(memory)
        return memory

    cdef Memory scratch(self, size_t size, size_t *offset):
        cdef Memory memory = self.result(size, True)
        self.dying.append(memory)  # nothing else is allocated before this call is recorded
        return memory

    cdef Memory _reused(self, size_t size, bint private):
        cdef Memory memory
        cdef Range whole
        while self.dying:
            memory = self.dying.pop()
            whole = Range(memory.address, memory.address + memory.size, True)
            entry = (self.timeline.first_stage(&whole, 1), id(memory), memory)
            heapq.heappush(self.idle.setdefault((memory.size, memory.private), []), entry)
        candidates = self.idle.get((size, private))
        if not candidates:
            return None
        if candidates[0][0] > self.ready and self.spent_on_overlap + size <= _OVERLAP_BYTES:
            self.spent_on_overlap += size
            return None
        return heapq.heappop(candidates)[2]

    cdef int hold(self, owner) except -1:
        self.owners[id(owner)] = owner

    cdef int enqueue(self, Work work, tuple kernels) except -1:
        cdef const Range *ranges = work.ranges
        cdef size_t i, count
        cdef uint32_t stage
        cdef Node node
        for i in range(work.count):
            node = _copy_dispatch(&work.dispatches[i], kernels[i])
            node.result_bytes = work.result_bytes if i == work.count - 1 else 0
            count = node.dispatch.argument_count
            stage = max(self.fence, self.timeline.first_stage(ranges, count))
            if stage == len(self.stages):
                self.stages.append([])
            self.stages[stage].append(node)
            self.timeline.add(ranges, count, stage)
            ranges += count
        self.releases_gil |= work.releases_gil

    cdef int close(self) except -1:
        for owner in self.owners.values():
            if type(owner) is Memory and (<Memory>owner).when_idle is self.dying:
                (<Memory>owner).when_idle = None

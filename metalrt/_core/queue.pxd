from libc.stdint cimport uint64_t

from metalrt._core.bridge cimport mrt_encoder, mrt_graph
from metalrt._core.cache cimport PlanCache
from metalrt._core.context cimport Context
from metalrt._core.memory cimport Memory
from metalrt._core.sink cimport Sink


cdef class Queue(Sink):
    cdef readonly Context context
    cdef readonly object device
    cdef readonly PlanCache plans
    cdef readonly bint inherited  # by a forked child, which cannot use it
    cdef mrt_encoder *handle
    cdef readonly uint64_t dispatches, barriers, waits, replays

    cdef Sink sink(self, str name)
    cdef int refuse_in_capture(self, str action) except -1
    cdef Memory allocate(self, size_t size, bint private)
    cdef bint make_room(self) except -1
    cdef uint64_t replay(self, mrt_graph *graph, tuple owners, bint releases_gil) except? 0
    cdef int wait_for(self, Memory memory) except -1
    cdef int wait_for_ticket(self, uint64_t ticket) except -1


cdef class CpuQueue(Queue):
    pass

from libc.stdint cimport uint64_t

from metalrt._core.bridge cimport mrt_encoder, mrt_graph
from metalrt._core.cache cimport PlanCache
from metalrt._core.context cimport Context
from metalrt._core.hazards cimport Hazards
from metalrt._core.memory cimport Memory
from metalrt._core.sink cimport Sink, Work


cdef enum:
    RING = 64  # more than can be in flight


cdef class Queue(Sink):
    cdef readonly Context context
    cdef readonly object device
    cdef readonly PlanCache plans
    cdef public bint inherited
    cdef bint on_cpu
    cdef mrt_encoder *handle
    cdef Hazards hazards  # of the dispatches since the last barrier
    cdef size_t open_dispatches
    # Tickets: the newest batch submitted, the newest let go of, and the newest waited for.
    cdef uint64_t submitted, retired, waited
    # By ticket modulo RING: what each batch uses, and the pool's total when it was submitted.
    cdef list held
    cdef list replayed
    cdef uint64_t issued[RING]
    cdef readonly uint64_t dispatches, barriers, waits

    cdef Sink sink(self, str name)
    cdef int refuse_in_capture(self, str action) except -1
    cdef int run_on_stream(self, Work work, void *stream) except -1
    cdef int replay(self, mrt_graph *graph, tuple owners, bint slow) except -1
    cdef int wait_for(self, Memory memory) except -1
    cdef int _submit(self) except -1
    cdef int _submitted(self, uint64_t ticket) except -1
    cdef int _retire(self) except -1
    cdef int _wait(self, uint64_t ticket) except -1
    cdef uint64_t _last_use(self, Memory memory) except? 0

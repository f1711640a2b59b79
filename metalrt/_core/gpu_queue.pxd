from libc.stdint cimport uint64_t

from metalrt._core.hazards cimport Hazards
from metalrt._core.memory cimport Memory
from metalrt._core.queue cimport Queue
from metalrt._core.sink cimport Work


cdef enum:
    RING = 64  # more submissions than can be in flight


cdef class GpuQueue(Queue):
    cdef Hazards hazards  # of the dispatches since the last barrier
    cdef size_t open_dispatches, open_result_bytes  # not yet submitted
    cdef Memory arena
    cdef size_t arena_used
    cdef uint64_t arena_needed  # the ticket of the last call too large for an arena of usual size
    # Tickets: the newest submitted, the newest let go of, and the newest waited for.
    cdef uint64_t submitted, retired, waited
    # By ticket modulo RING: what each submission uses, and the pool's total when it was made.
    cdef list held
    cdef list replayed
    cdef uint64_t issued[RING]
    cdef list failures  # the tickets that each has spoilt, and its message
    cdef object alone  # the Future of `run_alone`, until it has been seen to end

    cdef int run_on_stream(self, Work work, void *stream) except -1
    cdef int note_import(self, Memory memory) except -1
    cdef int _submit(self) except -1
    cdef int _submitted(self, uint64_t ticket) except -1
    cdef int _retire(self) except -1
    cdef int _wait(self, uint64_t ticket) except -1
    cdef int _wait_for_all(self) except -1
    cdef uint64_t _last_use(self, Memory memory) except? 0

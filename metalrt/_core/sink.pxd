from metalrt._core.bridge cimport mrt_dispatch
from metalrt._core.hazards cimport Range
from metalrt._core.memory cimport Memory, Pool


cdef struct Work:
    mrt_dispatch *dispatches
    Range *ranges  # one for each argument of each dispatch, in order
    size_t count
    bint slow  # worth releasing the GIL for on the CPU


cdef class Sink:
    cdef Pool pool
    cdef Memory arena
    cdef size_t arena_used

    cdef int prepare(self) except -1
    cdef Memory allocate(self, size_t size, bint private)
    cdef Memory scratch(self, size_t size, size_t *offset)
    cdef int hold(self, owner) except -1
    cdef int enqueue(self, Work work, tuple pipelines) except -1


cdef Sink capture()
cdef int set_capture(Sink sink) except -1

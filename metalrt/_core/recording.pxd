from libc.stdint cimport uint32_t, uint64_t

from metalrt._core.bridge cimport MRT_MAX_ARGUMENTS, mrt_argument, mrt_dispatch
from metalrt._core.hazards cimport Timeline
from metalrt._core.memory cimport Memory
from metalrt._core.queue cimport Queue
from metalrt._core.sink cimport Sink
from metalrt._core.view cimport View


cdef class Node:
    cdef object kernel  # a Pipeline, or until the capture ends, perhaps a Kernel
    cdef mrt_dispatch dispatch
    cdef mrt_argument arguments[MRT_MAX_ARGUMENTS]
    cdef list constants
    cdef size_t result_bytes


cdef class Recording(Sink):
    cdef Queue queue
    cdef list stages
    cdef Timeline timeline
    cdef uint32_t fence  # the stages before it take no more dispatches
    cdef dict owners  # by identity
    cdef dict watches  # whether each one's memory is written
    cdef bint releases_gil
    cdef list dying  # results that have lost their last Buffer since the last allocation
    cdef dict idle  # by size and storage: a heap of them, by the first stage that may write each
    cdef uint32_t ready  # the stage at which the coming call's arrays are
    cdef size_t spent_on_overlap

    cdef void expect(self, const View **arrays, int count, uint64_t written) noexcept
    cdef int follow(self, watch, bint written) except -1
    cdef Memory _reused(self, size_t size, bint private)
    cdef int close(self) except -1

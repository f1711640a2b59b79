from libc.stdint cimport int64_t, uint64_t

from metalrt._core.bridge cimport mrt_argument, mrt_dispatch
from metalrt._core.hazards cimport Range
from metalrt._core.sink cimport Work
from metalrt._core.view cimport View


cdef enum:
    MAX_SLOTS = 32  # arguments and results of an op


# How to make one argument of a dispatch.
cdef struct Recipe:
    int slot  # of an argument or result, or one of the three sources in program.pyx
    bint written
    int64_t offset, low, high
    const char *params
    size_t size


cdef class Program:
    cdef bytes key
    cdef tuple options  # kept alive, since the key may hold their addresses
    cdef object plan
    cdef tuple layouts, bounds
    cdef tuple kernels  # Pipelines once they are built
    cdef bint built
    cdef dict disjoint
    cdef uint64_t written  # a bit for each slot
    cdef uint64_t missing  # a bit for the slot of each result that the call must allocate
    cdef int first_result
    cdef list arrays  # the bytearrays that the pointers below lead into
    cdef View *results
    cdef mrt_dispatch *dispatches
    cdef Recipe *recipes
    cdef size_t dispatch_count, recipe_count
    cdef size_t scratch_bytes, result_bytes
    cdef bint releases_gil

    cdef void *_array(self, size_t count, size_t size) except NULL
    cdef int _lay_out(self) except -1
    cdef int build(self, registry) except -1
    cdef int check_overlap(self, str name, const View **views) except -1
    cdef int _check_exactly(self, str name, const View **views, int first, int second) except -1
    cdef size_t work_bytes(self) noexcept
    cdef Work fill(self, void *space, const View **views, const View *scratch) noexcept

from metalrt._core.bridge cimport mrt_dispatch
from metalrt._core.hazards cimport Range
from metalrt._core.memory cimport Memory, Pool


cdef enum:
    # Work goes to the GPU in pieces that make or allocate about this much. A piece then ends long
    # before the display's watchdog would stop it.
    PIECE_BYTES = 64 << 20


# The dispatches of one call.
cdef struct Work:
    mrt_dispatch *dispatches
    Range *ranges  # one for each argument of each dispatch, in order
    size_t count
    size_t result_bytes
    bint releases_gil  # on the CPU, where it runs long enough for that to pay


cdef class Sink:
    cdef Pool pool

    cdef int admit(self, Memory memory, bint written) except -1
    cdef Memory result(self, size_t size, bint private)
    cdef int prepare(self) except -1
    cdef Memory scratch(self, size_t size, size_t *offset)
    cdef int hold(self, owner) except -1
    cdef int enqueue(self, Work work, tuple kernels) except -1


cdef Sink capture()
cdef int set_capture(Sink sink) except -1

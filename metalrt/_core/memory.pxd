from libc.stdint cimport uint64_t

from metalrt._core.bridge cimport mrt_buffer, mrt_origin
from metalrt._core.context cimport Context


cdef enum:
    SIZE_CLASSES = 256


cdef struct Block:
    mrt_buffer *handle
    size_t size
    Block *next


cdef class Memory:
    cdef Pool pool
    cdef mrt_buffer *handle
    cdef Block *block  # NULL if the memory is borrowed from `producer`
    cdef object producer
    cdef char *contents  # NULL if the host cannot see it
    cdef uint64_t address
    cdef size_t size
    cdef bint private
    cdef uint64_t ticket  # of the last submission that uses it
    cdef object watch  # a TensorWatch, if the producer can move the memory
    cdef size_t buffers  # how many lie over it
    # For the result of a captured op: nothing has run that writes it; and while the capture lasts,
    # the list that it joins when its last Buffer dies.
    cdef bint unwritten
    cdef list when_idle


cdef inline bint guarded(Memory memory) noexcept:
    """Whether a sink must `admit` each use of it."""
    return memory.unwritten or memory.watch is not None


cdef class Pool:
    cdef Context context
    cdef Block *spare[2][SIZE_CLASSES]
    cdef size_t spare_limit
    cdef readonly size_t spare_bytes
    cdef readonly size_t live_bytes
    cdef uint64_t issued_bytes  # all that was ever handed out
    cdef size_t borrowed

    cdef Memory allocate(self, size_t size, bint private)
    cdef Memory borrow(self, mrt_origin origin, void *memory, size_t size, producer)
    cdef void take_back(self, Block *block, bint private) noexcept
    cdef void trim(self) noexcept

cimport numpy as cnp
from libc.stdint cimport int64_t

from metalrt._core.bridge cimport mrt_origin
from metalrt._core.memory cimport Memory
from metalrt._core.queue cimport Queue
from metalrt._core.view cimport View


cdef class Buffer:
    cdef Queue queue
    cdef Memory memory
    cdef View view
    cdef object __weakref__

    cdef cnp.ndarray _phantom(self)
    cdef Buffer _like(self, cnp.ndarray phantom)


cdef Buffer allocated(Queue queue, const View *layout, bint private)
cdef Buffer borrowed(
    Queue queue, const View *layout, mrt_origin origin, void *memory, int64_t offset, producer
)
cdef Buffer viewing(Queue queue, Memory memory, const View *layout, int64_t offset)

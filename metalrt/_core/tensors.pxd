from libc.stdint cimport int32_t

from metalrt._core.view cimport View


cdef class TensorReader:
    cdef void *export
    cdef tuple types
    cdef object grad_enabled
    cdef int32_t device_type, device_id

    cdef int read(self, View *view, tensor) except -1

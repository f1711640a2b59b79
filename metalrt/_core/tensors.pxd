from libc.stdint cimport int32_t, int64_t

from metalrt._core.view cimport View

ctypedef int32_t (*Getter)(void *tensor, int64_t *value) noexcept


cdef class TensorReader:
    cdef void *export
    cdef Getter storage_size, storage_offset
    cdef tuple types
    cdef object grad_enabled
    cdef int32_t device_type, device_id

    cdef int read(self, View *view, tensor) except -1

from metalrt._core.bridge cimport MRT_OK, mrt_device, mrt_device_info, mrt_status


cdef int raise_status(mrt_status status) except -1


cdef inline int check(mrt_status status) except -1:
    return 0 if status == MRT_OK else raise_status(status)


cdef class Context:
    cdef mrt_device *handle
    cdef const mrt_device_info *info
    cdef readonly str kind
    cdef readonly int index

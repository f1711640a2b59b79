"""The bridge's device handle, and its status codes as exceptions."""

cimport cython

from metalrt._core cimport bridge

from metalrt import _errors

cdef dict _KINDS = {"cpu": bridge.MRT_CPU, "metal": bridge.MRT_METAL, "cuda": bridge.MRT_CUDA}
cdef dict _ERRORS = {
    bridge.MRT_ERROR_ARGUMENT: ValueError,
    bridge.MRT_ERROR_NO_DEVICE: _errors.NoDeviceError,
    bridge.MRT_ERROR_ALLOCATION: _errors.AllocationError,
    bridge.MRT_ERROR_COMPILE: _errors.CompileError,
}


cdef int raise_status(mrt_status status) except -1:
    message = bridge.mrt_last_error().decode("utf-8", "replace")
    raise _ERRORS.get(status, _errors.ExecutionError)(message)


@cython.final
@cython.no_gc
cdef class Context:
    """Every other handle holds its Context, so the device is released last."""

    def __cinit__(self, str kind not None, int index):
        cdef bridge.mrt_kind code = _KINDS[kind]
        cdef mrt_status status
        with nogil:
            status = bridge.mrt_device_open(code, index, &self.handle)
        check(status)
        self.info = bridge.mrt_device_describe(self.handle)
        self.kind = kind
        self.index = index

    def __dealloc__(self):
        bridge.mrt_device_release(self.handle)

    def facts(self):
        return {
            "name": (<const char *>self.info.name).decode("utf-8", "replace"),
            "architecture": (<const char *>self.info.architecture).decode(),
            "memory_bytes": self.info.memory_bytes,
            "max_buffer_bytes": self.info.max_buffer_bytes,
            "cores": self.info.cores,
            "has_matrix": bool(self.info.has_matrix),
        }

"""A compiled kernel."""

cimport cython

from metalrt._core cimport bridge
from metalrt._core.context cimport check


@cython.final
@cython.no_gc
cdef class Pipeline:
    """A compiled kernel, from `Library.pipeline`. `name` is that of its function."""

    def __cinit__(
        self, Context context not None, bytes code not None, str entry not None, str name not None
    ):
        cdef bytes encoded = entry.encode()
        cdef const char *symbol = encoded
        cdef const char *text = code
        cdef size_t size = len(code)
        cdef bridge.mrt_status status
        self.context = context
        self.name = name
        with nogil:
            status = bridge.mrt_pipeline_create(context.handle, text, size, symbol, &self.handle)
        check(status)

    def __dealloc__(self):
        bridge.mrt_pipeline_release(self.handle)

    def __repr__(self):
        return f"<metalrt pipeline {self.name} on {self.context.kind}>"

    @property
    def max_threads(self):
        """The most threads that one threadgroup may have."""
        return bridge.mrt_pipeline_max_threads(self.handle)

from metalrt._core.bridge cimport mrt_pipeline
from metalrt._core.context cimport Context


cdef class Pipeline:
    cdef Context context
    cdef mrt_pipeline *handle
    cdef readonly str name

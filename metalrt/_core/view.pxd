cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from metalrt._core.bridge cimport mrt_buffer
from metalrt._core.hazards cimport Range


cdef enum:
    MAX_AXES = 8


# An array of any kind, as a dispatch needs it.
cdef struct View:
    mrt_buffer *handle  # NULL if `offset` is a raw address
    uint64_t offset  # of the first element
    uint64_t address  # of the first element, for hazards and overlap
    int64_t low, high  # the bytes spanned, from the first element; both 0 if there are none
    int dtype
    int ndim
    bint writable
    int64_t shape[MAX_AXES]
    int64_t strides[MAX_AXES]  # in bytes


cdef int[16] SIZES  # by dtype


cdef inline int itemsize(int dtype) noexcept:
    return SIZES[dtype]


cdef inline Range range_of(const View *view, bint written) noexcept:
    """The addresses that it spans. Those of an absent or empty array meet no others."""
    if not view or view.low == view.high:
        return Range(0, 0, written)
    return Range(view.address + view.low, view.address + view.high, written)


cdef int from_dlpack(int code, int bits) noexcept
cdef int measure(View *view, str subject) except -1
cdef int describe(View *view, str subject, shape, strides, int64_t unit, int dtype) except -1
cdef int describe_ndarray(View *view, str subject, cnp.ndarray array) except -1
cdef cnp.ndarray as_ndarray(const View *view, void *data, dtype)
cdef tuple shape_of(const View *view)
cdef tuple strides_of(const View *view)

"""Shapes and strides, to and from Python and NumPy. A `subject` starts each message."""

from cpython.ref cimport Py_INCREF

import sys

from metalrt._dtypes import CODES, DTYPES, NAMES

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type, cnp.dtype, int, cnp.npy_intp *, cnp.npy_intp *, void *, int, void *
    )

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t *)

cdef int64_t _LIMIT = <int64_t>1 << 56  # bytes; sums of MAX_AXES such spans cannot overflow

cdef int[16] _DLPACK_CODES
cdef int _DTYPE_COUNT = len(NAMES)
for _code, _dtype in enumerate(DTYPES.values()):
    SIZES[_code], _DLPACK_CODES[_code] = _dtype.size, _dtype.dlpack_code

# One more than the dtype of each of NumPy's type numbers, learnt on first sight.
cdef char[512] _SEEN


cdef int from_dlpack(int code, int bits) noexcept:
    """The dtype of that DLPack type, or -1."""
    cdef int dtype
    for dtype in range(_DTYPE_COUNT):
        if _DLPACK_CODES[dtype] == code and 8 * SIZES[dtype] == bits:
            return dtype
    return -1


cdef int _set_axes(View *view, str subject, Py_ssize_t ndim) except -1:
    if ndim > MAX_AXES:
        raise ValueError(f"{subject} must have at most {MAX_AXES} axes, got {ndim}")
    view.ndim = ndim


cdef int measure(View *view, str subject) except -1:
    cdef int64_t reach
    cdef int axis
    view.low, view.high = 0, itemsize(view.dtype)
    for axis in range(view.ndim):
        if view.shape[axis] == 0:
            view.low = view.high = 0
            return 0
        if multiply_overflows(view.shape[axis] - 1, view.strides[axis], &reach):
            reach = _LIMIT
        if not -_LIMIT < reach < _LIMIT:
            raise ValueError(f"{subject} must fit in memory, got shape {list(shape_of(view))}")
        if reach < 0:
            view.low += reach
        else:
            view.high += reach


cdef int describe(View *view, str subject, shape, strides, int64_t unit, int dtype) except -1:
    """Sets a writable layout. `strides` are in units of `unit` bytes, or None for row-major."""
    cdef int64_t step = itemsize(dtype)
    cdef int axis
    cdef bint too_large = False
    _set_axes(view, subject, len(shape))
    view.dtype, view.writable = dtype, True
    for axis in range(view.ndim - 1, -1, -1):
        try:
            view.shape[axis] = shape[axis]
        except OverflowError:
            too_large = True
            break
        if view.shape[axis] < 0:
            raise ValueError(f"{subject} must have no negative length, got shape {list(shape)}")
        if strides is None:
            view.strides[axis] = step
        else:
            too_large |= multiply_overflows(strides[axis], unit, &view.strides[axis])
        too_large |= multiply_overflows(step, max(view.shape[axis], 1), &step)
    if too_large:
        raise ValueError(f"{subject} must fit in memory, got shape {list(shape)}")
    return measure(view, subject)


cdef int _dtype_code(str subject, cnp.ndarray array) except -1:
    cdef size_t number = cnp.PyArray_TYPE(array)
    if cnp.PyArray_ISNOTSWAPPED(array) and number < sizeof(_SEEN):
        if not _SEEN[number]:
            _SEEN[number] = CODES.get(array.dtype.name, -1) + 1
        if _SEEN[number]:
            return _SEEN[number] - 1
    raise TypeError(f"{subject} must have a dtype among {', '.join(NAMES)}, got {array.dtype}")


def is_masked(array):
    module = sys.modules.get("numpy.ma")
    return module is not None and isinstance(array, module.MaskedArray) and module.is_masked(array)


cdef int describe_ndarray(View *view, str subject, cnp.ndarray array) except -1:
    cdef int axis
    if not cnp.PyArray_CheckExact(array) and is_masked(array):
        raise ValueError(f"{subject} must have no masked elements; use its filled()")
    _set_axes(view, subject, cnp.PyArray_NDIM(array))
    view.dtype = _dtype_code(subject, array)
    view.handle = NULL
    view.offset = view.address = <size_t>cnp.PyArray_DATA(array)
    view.writable = cnp.PyArray_ISWRITEABLE(array)
    for axis in range(view.ndim):
        view.shape[axis] = cnp.PyArray_DIM(array, axis)
        view.strides[axis] = cnp.PyArray_STRIDE(array, axis)
    return measure(view, subject)


cdef cnp.ndarray as_ndarray(const View *view, void *data, dtype):
    """An array of the view's layout at `data`, which it does not keep alive."""
    cdef int flags = cnp.NPY_ARRAY_WRITEABLE if view.writable else 0
    Py_INCREF(dtype)  # the call steals a reference
    return PyArray_NewFromDescr(
        cnp.ndarray, dtype, view.ndim, <cnp.npy_intp *>view.shape, <cnp.npy_intp *>view.strides,
        data, flags, NULL,
    )


cdef tuple shape_of(const View *view):
    return tuple([view.shape[axis] for axis in range(view.ndim)])


cdef tuple strides_of(const View *view):
    return tuple([view.strides[axis] for axis in range(view.ndim)])

"""Reads PyTorch's tensors through DLPack's C exchange API, which is much faster than Python."""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

from metalrt._core.dltensor cimport DLTensor
from metalrt._core.view cimport MAX_AXES, from_dlpack, itemsize, measure

import ctypes

ctypedef int (*_Export)(PyObject *, DLTensor *) noexcept

cdef const char *_CAPSULE = "dlpack_exchange_api"
cdef double _ORDINARY = 2.0**48  # elements; anything larger is left to the checks for overflow


# The start of DLPackExchangeAPI, in major version 1.
cdef struct Exchange:
    uint32_t major
    uint32_t minor
    void *previous
    void *managed_functions[3]
    void *export


cdef inline size_t *_handle(tensor) noexcept:
    """Its at::Tensor, which holds the pointer `_cdata`. Asking for that would slow a small call."""
    return <size_t *>(<PyObject *>tensor + 1)


cdef Getter _getter(torch, str name) except NULL:
    """A function of PyTorch's stable C ABI."""
    function = ctypes.CDLL(torch._C.__file__)[name]
    return <Getter><size_t>ctypes.cast(function, ctypes.c_void_p).value


@cython.final
cdef class TensorReader:
    """Takes ordinary tensors of one device. Their host's `describe` takes or refuses the rest."""

    def __cinit__(self, torch, tuple types not None, device_type, device_id):
        cdef const Exchange *exchange
        capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        probe = torch.empty(0)
        if PyCapsule_IsValid(capsule, _CAPSULE) and _handle(probe)[0] == probe._cdata:
            exchange = <Exchange *>PyCapsule_GetPointer(capsule, _CAPSULE)
            self.export = exchange.export if exchange.major == 1 else NULL
        self.storage_size = _getter(torch, "aoti_torch_get_storage_size")
        self.storage_offset = _getter(torch, "aoti_torch_get_storage_offset")
        self.types, self.grad_enabled = types, torch.is_grad_enabled
        self.device_type, self.device_id = device_type, device_id

    cdef int read(self, View *view, tensor) except -1:
        """Whether it has set the view."""
        if not self.export or type(tensor) not in self.types:
            return False
        if (tensor.requires_grad and self.grad_enabled()) or tensor.is_neg():
            return False
        cdef DLTensor found
        if (<_Export>self.export)(<PyObject *>tensor, &found):
            PyErr_Clear()
            return False
        view.dtype, view.ndim = from_dlpack(found.code, found.bits), found.ndim
        if found.device_type != self.device_type or found.device_id != self.device_id:
            return False
        if view.dtype < 0 or found.lanes != 1 or found.ndim > MAX_AXES:
            return False
        if not found.data or not found.strides:
            return False

        cdef double count = 1
        cdef int axis
        for axis in range(found.ndim):
            count *= max(found.shape[axis], 1)
            if count > _ORDINARY or not 0 <= found.strides[axis] < _ORDINARY:
                return False
            view.shape[axis] = found.shape[axis]
            view.strides[axis] = found.strides[axis] * itemsize(view.dtype)
        view.handle = NULL
        view.offset = view.address = <uint64_t>found.data + found.byte_offset
        view.writable = True
        measure(view, "")
        cdef int64_t size, offset  # a storage can be shrunk under its tensors
        cdef size_t *handle = _handle(tensor)
        if self.storage_size(handle, &size) or self.storage_offset(handle, &offset):
            return False
        return offset * itemsize(view.dtype) + view.high <= size

"""Reads PyTorch's tensors through DLPack's C exchange API, which is much faster than Python."""

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport PyObject
from libc.stdint cimport uint32_t, uint64_t

from metalrt._core.dltensor cimport DLTensor
from metalrt._core.view cimport MAX_AXES, from_dlpack, itemsize, measure

ctypedef int (*_Export)(PyObject *, DLTensor *) noexcept

cdef const char *_CAPSULE = "dlpack_exchange_api"
cdef double _ORDINARY = 2.0**48  # elements; anything larger is left to the checks for overflow
cdef uint64_t _LARGEST_OFFSET = 1ULL << 40


# The start of DLPackExchangeAPI, in major version 1.
cdef struct Exchange:
    uint32_t major
    uint32_t minor
    void *previous
    void *managed_functions[3]
    void *export


@cython.final
cdef class TensorReader:
    """Takes ordinary tensors of one device. Their host's `describe` takes or refuses the rest."""

    def __cinit__(self, capsule, tuple types not None, grad_enabled, device_type, device_id):
        cdef const Exchange *exchange
        if PyCapsule_IsValid(capsule, _CAPSULE):
            exchange = <Exchange *>PyCapsule_GetPointer(capsule, _CAPSULE)
            self.export = exchange.export if exchange.major == 1 else NULL
        self.types, self.grad_enabled = types, grad_enabled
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
        # A view of a freed storage has its offset for an address. Asking every tensor for its
        # storage would add a quarter to a small call, so only those with low addresses are asked.
        return view.address > _LARGEST_OFFSET or tensor.untyped_storage().nbytes() >= view.high

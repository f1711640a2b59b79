"""DLPack, in and out, in its legacy and versioned capsules."""

from cpython.pycapsule cimport (
    PyCapsule_GetPointer,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyCapsule_SetName,
)
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from metalrt._core cimport bridge
from metalrt._core.buffer cimport Buffer, borrowed
from metalrt._core.dltensor cimport DLTensor
from metalrt._core.gpu_queue cimport GpuQueue
from metalrt._core.queue cimport Queue
from metalrt._core.view cimport MAX_AXES, View, describe, from_dlpack, itemsize

from metalrt._core.watch import watch_of
from metalrt._dtypes import DTYPES, NAMES


cdef extern from "Python.h":
    bint Py_IsInitialized() nogil
    bint capsule_is "PyCapsule_IsValid"(PyObject *, const char *)
    void *capsule_pointer "PyCapsule_GetPointer"(PyObject *, const char *)


cdef struct Legacy:
    DLTensor tensor
    void *context
    void (*deleter)(Legacy *) noexcept nogil


cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void *context
    void (*deleter)(Versioned *) noexcept nogil
    uint64_t flags
    DLTensor tensor


# What an export allocates. The consumer is given one of the first two fields.
cdef struct Export:
    Legacy legacy
    Versioned versioned
    PyObject *buffer
    int64_t shape[MAX_AXES]
    int64_t strides[MAX_AXES]


cdef enum:
    _CPU = 1
    _CUDA = 2
    _CUDA_HOST = 3
    _METAL = 8
    _READ_ONLY = 1
    _IS_COPIED = 2

cdef dict _DEVICE_TYPES = {"cpu": _CPU, "cuda": _CUDA, "metal": _METAL}
cdef dict _DEVICE_NAMES = {_CUDA: "cuda", _METAL: "metal"}


cdef void _release(Export *export) noexcept nogil:
    # A consumer may call this from any thread, and even after the interpreter has gone.
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>export.buffer)
    free(export)


cdef void _delete_legacy(Legacy *managed) noexcept nogil:
    _release(<Export *>managed.context)


cdef void _delete_versioned(Versioned *managed) noexcept nogil:
    _release(<Export *>managed.context)


cdef void _drop_capsule(PyObject *capsule) noexcept:
    """A consumer renames the capsule that it takes, so one with its first name is still ours."""
    if capsule_is(capsule, "dltensor"):
        _delete_legacy(<Legacy *>capsule_pointer(capsule, "dltensor"))
    elif capsule_is(capsule, "dltensor_versioned"):
        _delete_versioned(<Versioned *>capsule_pointer(capsule, "dltensor_versioned"))


ctypedef void (*_Destructor)(object) noexcept


def device_of(Queue queue not None):
    return _DEVICE_TYPES[queue.context.kind], queue.context.index


cdef bint _whole_elements(const View *view) noexcept:
    cdef int axis, size = itemsize(view.dtype)
    for axis in range(view.ndim):
        if view.shape[axis] > 1 and view.strides[axis] % size:
            return False
    return view.address % size == 0


def export(Buffer buffer not None, max_version, dl_device, copy):
    cdef Queue queue = buffer.queue
    device = device_of(queue) if dl_device is None else tuple([int(part) for part in dl_device])
    cdef bint to_host = device == (_CPU, 0) and queue.context.kind != "cpu"
    cdef bint versioned = max_version is not None and max_version[0] >= 1
    if not to_host and device != device_of(queue):
        raise BufferError(f"a Buffer on {queue.context.kind} cannot be exported to device {device}")
    queue.refuse_in_capture("exporting a buffer")
    queue.admit(buffer.memory, False)

    cdef bint hidden = to_host and buffer.memory.private
    if hidden and copy is False:
        raise BufferError("a private Buffer cannot be exported to the host without a copy")
    if copy or hidden:
        buffer = queue.device._duplicate(buffer, "shared" if to_host else buffer.storage)
    cdef const View *view = &buffer.view
    if not _whole_elements(view):
        raise BufferError("DLPack cannot describe a Buffer that is not aligned to its elements")
    if not view.writable and not versioned:
        raise BufferError("a read-only Buffer needs DLPack 1.0 or later")
    queue.wait_for(buffer.memory)

    cdef DLTensor tensor
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = DTYPES[NAMES[view.dtype]].dlpack_code, 8 * itemsize(view.dtype)
    tensor.lanes, tensor.ndim = 1, view.ndim
    tensor.data = buffer.memory.contents if to_host else bridge.mrt_buffer_native(view.handle)
    tensor.byte_offset = view.offset
    if tensor.device_type != _METAL:  # where `data` is the MTLBuffer, and no pointer
        tensor.data, tensor.byte_offset = <char *>tensor.data + view.offset, 0

    cdef Export *made = <Export *>calloc(1, sizeof(Export))
    cdef int axis
    if not made:
        raise MemoryError
    for axis in range(view.ndim):
        made.shape[axis] = view.shape[axis]
        made.strides[axis] = view.strides[axis] // itemsize(view.dtype)
    tensor.shape, tensor.strides = made.shape, made.strides
    flags = (0 if view.writable else _READ_ONLY) | (_IS_COPIED if copy or hidden else 0)
    made.legacy = Legacy(tensor, made, _delete_legacy)
    made.versioned = Versioned(1, 0, made, _delete_versioned, flags, tensor)
    made.buffer = <PyObject *>buffer
    Py_INCREF(buffer)
    if versioned:
        return PyCapsule_New(&made.versioned, "dltensor_versioned", <_Destructor>_drop_capsule)
    return PyCapsule_New(&made.legacy, "dltensor", <_Destructor>_drop_capsule)


cdef class _Import:
    """Owns a producer's tensor, for as long as a Memory holds this."""

    cdef Legacy *legacy
    cdef Versioned *versioned
    cdef const DLTensor *tensor
    cdef bint writable

    def __cinit__(self, capsule):
        self.writable = True
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            self.versioned = <Versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
            PyCapsule_SetName(capsule, "used_dltensor_versioned")
            if self.versioned.major != 1:
                raise ValueError(f"wrap: DLPack version {self.versioned.major} is not supported")
            if self.versioned.flags & _IS_COPIED:
                raise ValueError("wrap: the object made a copy instead of sharing its memory")
            self.tensor = &self.versioned.tensor
            self.writable = not self.versioned.flags & _READ_ONLY
        elif PyCapsule_IsValid(capsule, "dltensor"):
            self.legacy = <Legacy *>PyCapsule_GetPointer(capsule, "dltensor")
            PyCapsule_SetName(capsule, "used_dltensor")
            self.tensor = &self.legacy.tensor
        else:
            raise TypeError(f"wrap: __dlpack__ must give an unused capsule, got {capsule!r}")

    def __dealloc__(self):
        if self.versioned and self.versioned.deleter:
            self.versioned.deleter(self.versioned)
        if self.legacy and self.legacy.deleter:
            self.legacy.deleter(self.legacy)


cdef bridge.mrt_origin _origin(Queue queue, int kind, int index) except *:
    if kind == _CPU or kind == _CUDA_HOST:
        return bridge.MRT_HOST_POINTER
    if (kind, index) != device_of(queue):
        where = f"{_DEVICE_NAMES.get(kind, f'DLPack device type {kind}')} number {index}"
        raise ValueError(f"wrap: the memory is on {where}, which {queue.device!r} cannot reach")
    return bridge.MRT_NATIVE_HANDLE


def wrap(Queue queue not None, producer):
    if not hasattr(producer, "__dlpack__"):
        raise TypeError(
            f"wrap: expected a NumPy array or a DLPack object, got {type(producer).__name__}; "
            "Device.array copies other data"
        )
    kind, index = producer.__dlpack_device__()
    _origin(queue, kind, index)
    # Given our stream, a CUDA producer orders its pending work before ours.
    options = {"stream": queue.native} if kind == _CUDA else {}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), copy=False, **options)
    except TypeError:
        capsule = producer.__dlpack__(**options)

    cdef _Import owner = _Import(capsule)
    watch = watch_of(producer, detached=True)
    if watch is not None and producer.is_neg():  # which DLPack drops
        raise ValueError("wrap: the tensor is lazily negated; use its resolve_neg()")
    cdef const DLTensor *tensor = owner.tensor
    cdef View layout
    cdef int axis, dtype = from_dlpack(tensor.code, tensor.bits)
    if tensor.lanes != 1 or dtype < 0:
        raise TypeError(
            f"wrap: the dtype must be one of {', '.join(NAMES)}, "
            f"got DLPack type code {tensor.code} of {tensor.bits} bits"
        )
    shape = [tensor.shape[axis] for axis in range(tensor.ndim)]
    strides = [tensor.strides[axis] for axis in range(tensor.ndim)] if tensor.strides else None
    describe(&layout, "wrap: the array", shape, strides, itemsize(dtype), dtype)
    layout.writable = owner.writable
    origin = _origin(queue, tensor.device_type, tensor.device_id)
    cdef Buffer buffer = borrowed(queue, &layout, origin, tensor.data, tensor.byte_offset, owner)
    buffer.memory.watch = watch
    if kind == _CUDA:
        (<GpuQueue?>queue).note_import(buffer.memory)
    return buffer

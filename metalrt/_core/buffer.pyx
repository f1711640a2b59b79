# cython: embedsignature=True, embedsignature.format=clinic
"""A strided array in device memory."""

cimport cython
from cpython.object cimport PyObject_RichCompare
from cpython.ref cimport Py_INCREF

from metalrt._core cimport bridge
from metalrt._core.hazards cimport meet
from metalrt._core.view cimport (
    as_ndarray,
    describe,
    describe_ndarray,
    itemsize,
    range_of,
    shape_of,
    strides_of,
)

import math
import numbers
import operator

import numpy as np

from metalrt import _dtypes

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    int PyArray_SetBaseObject(cnp.ndarray, object) except -1

cdef int64_t _NOWHERE = <int64_t>1 << 60
cdef int _making = 0  # keeps others from making one, as an argument would at a tuple's cost
cdef dict _UNSIGNED = {1: np.dtype("u1"), 2: np.dtype("u2"), 4: np.dtype("u4"), 8: np.dtype("i8")}


cdef Buffer viewing(Queue queue, Memory memory, const View *layout, int64_t offset):
    """Every Buffer is made here, and so lies inside its memory."""
    global _making
    if layout.low == layout.high:
        offset = 0
    elif offset + layout.low < 0 or offset + layout.high > <int64_t>memory.size:
        raise ValueError("the view reaches outside its memory")
    _making += 1
    cdef Buffer buffer = Buffer.__new__(Buffer)
    _making -= 1
    buffer.queue, buffer.memory = queue, memory
    memory.buffers += 1
    buffer.view = layout[0]
    buffer.view.handle = memory.handle
    buffer.view.offset = offset
    buffer.view.address = memory.address + offset
    return buffer


cdef Buffer allocated(Queue queue, const View *layout, bint private):
    cdef Buffer buffer = viewing(queue, queue.allocate(layout.high, private), layout, 0)
    buffer.view.writable = True
    return buffer


cdef Buffer borrowed(
    Queue queue, const View *layout, mrt_origin origin, void *memory, int64_t offset, producer
):
    """A Buffer whose first element lies `offset` bytes into another library's memory."""
    if layout.low == layout.high:
        return allocated(queue, layout, origin == bridge.MRT_NATIVE_HANDLE)
    if origin == bridge.MRT_HOST_POINTER or queue.context.info.kind != bridge.MRT_METAL:
        memory = <char *>memory + offset + layout.low
        offset = -layout.low
    block = queue.pool.borrow(origin, memory, offset + layout.high, producer)
    return viewing(queue, block, layout, offset)


def empty(Queue queue not None, tuple shape not None, str dtype not None, bint private):
    cdef View layout
    describe(&layout, "a buffer", shape, None, 0, _dtypes.CODES[dtype])
    return allocated(queue, &layout, private)


def wrap_ndarray(Queue queue not None, cnp.ndarray array not None):
    cdef View layout
    cdef Memory memory
    describe_ndarray(&layout, "wrap: the array", array)
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    if type(base) is Buffer and (<Buffer>base).queue is queue:
        memory = (<Buffer>base).memory
        return viewing(queue, memory, &layout, layout.address - <size_t>memory.contents)
    return borrowed(queue, &layout, bridge.MRT_HOST_POINTER, <void *>layout.address, 0, array)


cdef _basic_index(item):
    if item is None or item is Ellipsis or type(item) is slice:
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return operator.index(item)
    raise TypeError(f"a Buffer takes integers, slices, ... and None as indices, got {item!r}")


@cython.final
@cython.no_gc_clear
@cython.freelist(16)
cdef class Buffer:
    """A strided array in a device's memory. Get one from a Device or from an op.

    Indexing gives views, and assignment queues a copy. A Buffer compares with a number by value,
    and with another Buffer by identity; one of a single element also converts to a number.
    """

    def __cinit__(self):
        if not _making:
            raise TypeError("use Device.empty, zeros, array or wrap to make a Buffer")

    def __dealloc__(self):
        if self.memory is not None:
            self.memory.buffers -= 1
            if not self.memory.buffers and self.memory.when_idle is not None:
                self.memory.when_idle.append(self.memory)

    def __repr__(self):
        kind = self.queue.context.kind
        return f"<metalrt.Buffer {self.shape} {self.dtype} on {kind}, {self.storage}>"

    def __len__(self):
        if not self.view.ndim:
            raise TypeError("len() of a Buffer with no axes")
        return self.view.shape[0]

    def __richcmp__(self, other, int comparison):
        """With a number it compares by value, and with anything else by identity."""
        if not isinstance(other, (numbers.Real, np.generic)):
            return NotImplemented
        values = self.item() if self.size == 1 else np.asarray(self)
        return PyObject_RichCompare(values, other, comparison)

    def __hash__(self):
        return object.__hash__(self)

    def __bool__(self):
        return bool(self.item() if self.size == 1 else len(self))

    def __int__(self):
        return int(self.item())

    def __float__(self):
        return float(self.item())

    def __index__(self):
        if self.view.ndim or self.dtype.kind not in "iu":
            raise TypeError("only an integer Buffer with no axes can be an index")
        return self.item()

    @property
    def shape(self):
        """The length of each axis."""
        return shape_of(&self.view)

    @property
    def strides(self):
        """In bytes."""
        return strides_of(&self.view)

    @property
    def dtype(self):
        """As NumPy's; bfloat16 is that of `ml_dtypes`."""
        return _dtypes.to_numpy(_dtypes.NAMES[self.view.dtype])

    @property
    def ndim(self):
        """The number of axes."""
        return self.view.ndim

    @property
    def size(self):
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self):
        """`size` times the bytes of an element, whatever the strides."""
        return self.size * itemsize(self.view.dtype)

    @property
    def device(self):
        """The Device whose memory it is."""
        return self.queue.device

    @property
    def storage(self):
        """"shared" or "private". The host can view only shared storage."""
        return "private" if self.memory.private else "shared"

    cdef cnp.ndarray _phantom(self):
        """An array of this layout at no real address, on which NumPy works out views."""
        return as_ndarray(&self.view, <void *>_NOWHERE, _UNSIGNED[itemsize(self.view.dtype)])

    cdef Buffer _like(self, cnp.ndarray phantom):
        cdef View layout
        describe_ndarray(&layout, "a view", phantom)
        layout.dtype = self.view.dtype
        offset = self.view.offset + layout.address - _NOWHERE
        return viewing(self.queue, self.memory, &layout, <int64_t>offset)

    def __getitem__(self, index):
        items = [_basic_index(item) for item in (index if type(index) is tuple else (index,))]
        if Ellipsis not in items:
            items.append(Ellipsis)  # or NumPy would read a single element
        return self._like(self._phantom()[tuple(items)])

    def __setitem__(self, index, data):
        if type(data) is Buffer and data.dtype != self.dtype:
            data = data.astype(self.dtype)
        self[index].copy_from(data)

    def reshape(self, *shape):
        """A view of another shape; ValueError if the strides do not allow one."""
        return self._like(self._phantom().reshape(*shape, copy=False))

    def swapaxes(self, first, second):
        """A view with two axes exchanged."""
        return self._like(self._phantom().swapaxes(first, second))

    def _broadcast(self, tuple shape):
        return self._like(np.broadcast_to(self._phantom(), shape))

    def _strided(self, shape, strides, int64_t offset, dtype):
        """Any view of the same memory, `offset` bytes on from this one."""
        cdef View layout
        describe(&layout, "a view", shape, strides, 1, _dtypes.CODES[_dtypes.name_of(dtype)])
        layout.writable = self.view.writable
        return viewing(self.queue, self.memory, &layout, self.view.offset + offset)

    def _may_overlap(self, Buffer other not None):
        return meet(range_of(&self.view, False), range_of(&other.view, False))

    def _host_view(self):
        """Like `numpy`, for memory that no queued work touches."""
        array = as_ndarray(&self.view, self.memory.contents + self.view.offset, self.dtype)
        Py_INCREF(self)  # the call steals a reference
        PyArray_SetBaseObject(array, self)
        return array

    def numpy(self):
        """A NumPy view of the memory, after the queued work that touches it has finished.

        The view is coherent until the buffer's next queued use.
        """
        if self.memory.private:
            raise ValueError("a private Buffer has no NumPy view; numpy.array(buffer) copies it")
        self.queue.refuse_in_capture("reading a buffer")
        self.queue.admit(self.memory, False)
        self.queue.wait_for(self.memory)
        return self._host_view()

    def __array__(self, dtype=None, copy=None):
        if not self.memory.private or copy is False:
            return np.array(self.numpy(), dtype, copy=copy)
        self.queue.refuse_in_capture("reading a buffer")
        return np.array(self.device._duplicate(self, "shared").numpy(), dtype)

    def item(self):
        """The one element, as a Python number. It waits as `numpy` does."""
        if self.size != 1:
            raise ValueError(f"a Buffer of shape {list(self.shape)} is not one number")
        return np.asarray(self).item()

    def tolist(self):
        """The elements, as nested lists. It waits as `numpy` does."""
        return np.asarray(self).tolist()

    def astype(self, dtype):
        """Queues a contiguous copy in another dtype. Floats become integers by truncation."""
        return self.device._converted(self, _dtypes.name_of(dtype))

    def copy(self):
        """Queues a contiguous copy, of the same storage."""
        return self.astype(self.dtype)

    def copy_from(self, data):
        """Queues a copy of `data`, broadcast to this shape, without waiting.

        `data` is a Buffer of the same device and dtype, or host data, which is read at once.
        """
        self.device._copy(self, data)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Exports the memory, after the queued work that touches it has finished."""
        from metalrt._core import dlpack

        return dlpack.export(self, max_version, dl_device, copy)

    def __dlpack_device__(self):
        from metalrt._core import dlpack

        return dlpack.device_of(self.queue)

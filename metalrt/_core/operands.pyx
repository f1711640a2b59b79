"""The arrays of one call, whichever their kind: reading their layouts, making more, launching.

Messages raised here follow the name of an argument.
"""

cimport cython
cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from metalrt._core.buffer cimport Buffer, allocated, viewing
from metalrt._core.gpu_queue cimport GpuQueue
from metalrt._core.memory cimport Memory, guarded
from metalrt._core.queue cimport CpuQueue
from metalrt._core.recording cimport Recording
from metalrt._core.sink cimport Work, capture
from metalrt._core.tensors cimport TensorReader
from metalrt._core.values cimport Values
from metalrt._core.view cimport describe, describe_ndarray, itemsize, shape_of

import numpy as np

from metalrt._core.host import host_of
from metalrt._core.watch import watch_of
from metalrt._dtypes import CODES, NAMES, to_numpy
from metalrt._errors import CaptureError

cnp.import_array()

cdef dict _CODES = CODES
cdef tuple _LITERALS = (int, float, list, tuple, range, np.integer, np.floating, np.bool_)
cdef Queue _cpu_queue = None


cdef Queue _default_cpu():
    global _cpu_queue
    if _cpu_queue is None:
        from metalrt._device import device

        _cpu_queue = device("cpu")._queue
    return _cpu_queue


cdef int _refuse_kind(value, bint takes_lists) except -1:
    wanted = "an array, a number or a list" if takes_lists else "an array"
    raise TypeError(
        f"must be {wanted}, got {type(value).__name__}; ops take Buffers, NumPy arrays and "
        "PyTorch tensors, and Device.wrap takes any other DLPack object"
    )


cdef int _refuse_device(Operands operands, str got) except -1:
    first = operands.arrays[0]
    where = f" on {operands.queue.device!r}" if operands.queue is not None else ""
    raise ValueError(
        f"must be on the device of the first argument ({type(first).__name__}{where}), got {got}"
    )


cdef int _describe_hosted(View *view, host, array) except -1:
    cdef TensorReader reader = host.reader
    if reader is not None and reader.read(view, array):
        return 0
    address, shape, strides, dtype = host.describe(array)
    cdef int code = _CODES[dtype]
    describe(view, "", shape, strides, itemsize(code), code)
    view.handle = NULL
    view.offset = view.address = address


cdef inline void _put(list items, int index, PyObject *item) noexcept:
    """`items[index] = item`, which as Cython writes it is a tenth of a small call."""
    cdef PyObject *old = PyList_GET_ITEM(items, index)
    if old != item:
        Py_INCREF(<object>item)
        PyList_SET_ITEM(items, index, <object>item)
        Py_XDECREF(old)


cdef object _new_ndarray(Queue queue, const View *layout):
    try:
        return np.empty(shape_of(layout), to_numpy(NAMES[layout.dtype]))
    except MemoryError:
        if not queue.make_room():
            raise
    return _new_ndarray(queue, layout)


@cython.final
@cython.no_gc
@cython.boundscheck(False)
@cython.wraparound(False)
cdef class Operands:
    def __cinit__(self):
        self.arrays = [None] * MAX_SLOTS

    cdef int take(self, tuple arguments, tuple outs) except -1:
        cdef list arrays = self.arrays
        cdef int slot, first = len(arguments)
        self.count = first + len(outs)
        for slot in range(first):
            _put(arrays, slot, PyTuple_GET_ITEM(arguments, slot))
        for slot in range(first, self.count):
            _put(arrays, slot, PyTuple_GET_ITEM(outs, slot - first))

    cdef int clear(self) except -1:
        cdef list arrays = self.arrays
        cdef int slot
        for slot in range(self.count):
            _put(arrays, slot, <PyObject *>None)
        self.queue = self.host = None
        self.has_values = self.has_guarded = False

    cdef int start(self) except -1:
        """Finds the route, from the first argument."""
        first = self.arrays[0]
        if type(first) is Buffer:
            self.queue = (<Buffer>first).queue
        elif cnp.PyArray_Check(first):
            self.queue = _default_cpu()
        else:
            self.host = host_of(first)
            if self.host is None:
                _refuse_kind(first, False)
            device = self.host.device
            if device is not None:
                self.queue = device._queue
        if self.queue is None:
            self.route = HOST
        elif type(self.queue) is CpuQueue:
            self.route = CPU
        else:
            self.route = GPU if self.host is None else STREAM

    cdef int read(self, int slot, str list_dtype) except -1:
        """Sets a slot's view. `list_dtype` is what a number or list becomes, if it may be one."""
        array = self.arrays[slot]
        if array is None:
            self.views[slot] = NULL
            return 0
        if type(array) is Buffer:
            if (<Buffer>array).queue is not self.queue or self.route == STREAM:
                _refuse_device(self, f"a Buffer on {array.device!r}")
            self.views[slot] = &(<Buffer>array).view
            self.has_guarded |= guarded((<Buffer>array).memory)
            return 0
        self.views[slot] = &self.space[slot]
        if cnp.PyArray_Check(array):
            if self.route != CPU:
                _refuse_device(self, "a NumPy array")
            return describe_ndarray(&self.space[slot], "", <cnp.ndarray>array)
        if list_dtype is not None:
            if type(array) is not Values and isinstance(array, _LITERALS):
                array = self.arrays[slot] = Values("", array, list_dtype)
            if type(array) is Values:
                self.has_values = True
                return describe_ndarray(&self.space[slot], "", (<Values>array).array)
        if self.host is not None and type(array) is type(self.arrays[0]):
            return self._read_hosted(slot, self.host)
        host = host_of(array)
        if host is None:
            _refuse_kind(array, list_dtype is not None)
        if self.host is None and not (self.route == CPU and host.target.is_cpu):
            _refuse_device(self, f"a {type(array).__name__} on {host.target.kind}")
        return self._read_hosted(slot, self.host or host)

    cdef int launch(self, Program program, str name) except -1:
        """Makes the missing results, and runs or records the call: all of it, or none."""
        cdef Sink sink = None
        if self.route == CPU or self.route == GPU:
            sink = self.queue.sink(name)
        elif capture() is not None:
            raise CaptureError(f"{name}: its arrays are not on the device that is being captured")
        if type(sink) is Recording:
            (<Recording>sink).expect(self.views, self.count, program.written)
        elif self.route != HOST and not program.built:
            program.build(self.queue.device._registry)
        if self.has_guarded:
            self._admit(program, sink)
        if program.missing:
            self._allocate_results(program, sink)
        if self.has_values and self.route != CPU:
            self._upload_values(sink)
        if self.route == HOST:
            self.host.launch(program.plan, self.arrays[:self.count])
        elif program.dispatch_count:
            self._dispatch(program, sink)

    cdef int _read_hosted(self, int slot, host) except -1:
        self.views[slot] = &self.space[slot]
        return _describe_hosted(&self.space[slot], host, self.arrays[slot])

    cdef int _admit(self, Program program, Sink sink) except -1:
        cdef int slot
        for slot, array in enumerate(self.arrays):
            if type(array) is Buffer:
                sink.admit((<Buffer>array).memory, program.written >> slot & 1)

    cdef int _allocate_results(self, Program program, Sink sink) except -1:
        """They are of the first argument's kind."""
        cdef const View *layout
        cdef int slot
        model = self.arrays[0]
        for slot in range(program.first_result, self.count):
            if not program.missing >> slot & 1:
                continue
            layout = &program.results[slot - program.first_result]
            if type(model) is Buffer:
                memory = sink.result(layout.high, (<Buffer>model).memory.private)
                self.arrays[slot] = viewing(self.queue, memory, layout, 0)
            elif self.host is None:
                self.arrays[slot] = _new_ndarray(self.queue, layout)
            else:
                self.arrays[slot] = self.host.empty(shape_of(layout), NAMES[layout.dtype])
                self._read_hosted(slot, self.host)
                continue
            self.read(slot, None)

    cdef int _upload_values(self, Sink sink) except -1:
        """Puts numbers and lists where a GPU can read them."""
        cdef Buffer buffer
        cdef cnp.ndarray data
        cdef int slot
        for slot in range(self.count):
            if type(self.arrays[slot]) is not Values:
                continue
            data = (<Values>self.arrays[slot]).array
            if self.route != GPU:
                self.arrays[slot] = self.host.upload(data)
                self._read_hosted(slot, self.host)
                continue
            buffer = allocated(self.queue, &self.space[slot], False)
            memcpy(buffer.memory.contents, cnp.PyArray_DATA(data), buffer.view.high)
            if type(sink) is Recording and self.queue.context.kind == "cuda":
                # Shared memory lies across the bus there, and every replay would cross it.
                buffer = self.queue.device._duplicate(buffer, "private")
            self.arrays[slot] = buffer
            self.views[slot] = &buffer.view

    cdef int _dispatch(self, Program program, Sink sink) except -1:
        cdef View scratch
        cdef size_t offset = 0, stream = 0
        cdef int slot
        block = None
        if self.route == STREAM:
            stream = self.host.stream()
            if program.scratch_bytes:
                block = self.host.empty((program.scratch_bytes,), "uint8")
                _describe_hosted(&scratch, self.host, block)
        else:
            sink.prepare()
            if program.scratch_bytes:
                block = sink.scratch(program.scratch_bytes, &offset)
                scratch.handle = (<Memory>block).handle
                scratch.offset = offset
                scratch.address = (<Memory>block).address + offset

        cdef uint64_t[1024] nearby
        cdef size_t size = program.work_bytes()
        cdef bytearray large = bytearray(size) if size > sizeof(nearby) else None
        cdef char *space = <char *>nearby if large is None else <char *>large
        cdef Work work = program.fill(space, self.views, &scratch)
        if self.route == STREAM:
            return (<GpuQueue>self.queue).run_on_stream(work, <void *>stream)
        if type(sink) is not CpuQueue:
            for slot in range(self.count):
                array = self.arrays[slot]
                if type(array) is Buffer:
                    sink.hold((<Buffer>array).memory)
                elif array is not None:  # host memory, which only a recording keeps
                    sink.hold(array)
                    (<Recording>sink).follow(watch_of(array), program.written >> slot & 1)
            if block is not None:
                sink.hold(block)
        return sink.enqueue(work, program.kernels)

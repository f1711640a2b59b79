"""The arrays of one call, whichever their kind: reading their layouts, making more, launching.

Messages raised here follow the name of an argument.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from metalrt._core.buffer cimport Buffer, allocated
from metalrt._core.layout cimport describe, describe_ndarray, itemsize, shape_of
from metalrt._core.memory cimport Memory
from metalrt._core.sink cimport Sink, Work, capture
from metalrt._core.tensors cimport TensorReader
from metalrt._core.values cimport Values

import numpy as np

from metalrt._dtypes import CODES, NAMES, to_numpy
from metalrt._errors import CaptureError
from metalrt._plan.host import host_of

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
    describe(view, shape, strides, itemsize(code), code)
    view.handle = NULL
    view.offset = view.address = address
    view.writable = True
    return 0


@cython.final
@cython.no_gc
cdef class Operands:
    cdef int start(self, list arrays) except -1:
        """Finds where the call runs, from its first argument."""
        first = arrays[0]
        self.arrays = arrays
        self.has_values = False
        self.queue = self.host = None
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
        return 0

    cdef int read(self, int slot, str list_dtype) except -1:
        """Sets a slot's view. `list_dtype` is what a number or list becomes, if it may be one."""
        array = self.arrays[slot]
        cdef bint on_cpu = self.queue is not None and self.queue.on_cpu
        if array is None:
            self.views[slot] = NULL
            return 0
        if type(array) is Buffer:
            if (<Buffer>array).queue is not self.queue or not (self.host is None or on_cpu):
                _refuse_device(self, f"a Buffer on {array.device!r}")
            self.views[slot] = &(<Buffer>array).view
            return 0
        self.views[slot] = &self.space[slot]
        if cnp.PyArray_Check(array):
            if not on_cpu:
                _refuse_device(self, "a NumPy array")
            return describe_ndarray(&self.space[slot], <cnp.ndarray>array)
        if list_dtype is not None:
            if isinstance(array, _LITERALS):
                array = self.arrays[slot] = Values("", array, list_dtype)
            if type(array) is Values:
                self.has_values = True
                return describe_ndarray(&self.space[slot], (<Values>array).array)
        if self.host is not None and type(array) is type(self.arrays[0]):
            return self._read_hosted(slot, self.host)
        host = host_of(array)
        if host is None:
            _refuse_kind(array, list_dtype is not None)
        if self.host is not None:
            return self._read_hosted(slot, self.host)
        if not on_cpu or host.target.kind != "cpu" or host.device is None:
            _refuse_device(self, f"a {type(array).__name__} on {host.target.kind}")
        return self._read_hosted(slot, host)

    cdef int _read_hosted(self, int slot, host) except -1:
        self.views[slot] = &self.space[slot]
        return _describe_hosted(&self.space[slot], host, self.arrays[slot])

    cdef int upload_values(self) except -1:
        """Puts numbers and lists where the device can read them."""
        cdef Buffer buffer
        cdef cnp.ndarray data
        cdef int slot
        if self.queue is not None and self.queue.on_cpu:
            return 0
        for slot in range(len(self.arrays)):
            if type(self.arrays[slot]) is not Values:
                continue
            data = (<Values>self.arrays[slot]).array
            if self.host is not None:
                self.arrays[slot] = self.host.upload(data)
                self._read_hosted(slot, self.host)
            else:
                buffer = allocated(self.queue, &self.space[slot], False)
                memcpy(buffer.memory.contents, cnp.PyArray_DATA(data), buffer.view.high)
                if self.queue.context.kind == "cuda" and capture() is not None:
                    # Shared memory lies across the bus there, and every replay would cross it.
                    buffer = self.queue.device._duplicate(buffer, "private")
                self.arrays[slot] = buffer
                self.views[slot] = &buffer.view
        return 0

    cdef int allocate_results(self, Program program, int first) except -1:
        """Makes the results that did not come as `out`, of the first argument's kind."""
        cdef const View *layout
        cdef int slot
        model = self.arrays[0]
        for slot in range(first, len(self.arrays)):
            if not program.missing >> (slot - first) & 1:
                continue
            layout = &program.results[slot - first]
            if type(model) is Buffer:
                self.arrays[slot] = allocated(self.queue, layout, (<Buffer>model).memory.private)
            elif self.host is None:
                self.arrays[slot] = np.empty(shape_of(layout), to_numpy(NAMES[layout.dtype]))
            else:
                self.arrays[slot] = self.host.empty(shape_of(layout), NAMES[layout.dtype])
                self._read_hosted(slot, self.host)
                continue
            self.read(slot, None)
        return 0

    cdef int launch(self, Program program, str name) except -1:
        cdef bint on_host_stream = self.host is not None and not (
            self.queue is not None and self.queue.on_cpu
        )
        if on_host_stream and capture() is not None:
            raise CaptureError(f"{name}: its arrays are not on the device that is being captured")
        if self.queue is None:
            self.host.launch(program.plan, self.arrays)
            return 0

        cdef Sink sink = None if on_host_stream else self.queue.sink(name)
        cdef View scratch
        cdef size_t offset = 0, stream = 0
        if not program.dispatch_count:
            return 0
        block = None
        if on_host_stream:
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
        cdef void *space = <void *>nearby if size <= sizeof(nearby) else malloc(size)
        cdef Work work
        if not space:
            raise MemoryError
        try:
            work = program.fill(space, self.views, &scratch)
            if on_host_stream:
                return self.queue.run_on_stream(work, <void *>stream)
            if sink is not self.queue or not self.queue.on_cpu:
                for array in self.arrays:
                    if array is not None:
                        sink.hold((<Buffer>array).memory if type(array) is Buffer else array)
                if block is not None:
                    sink.hold(block)
            return sink.enqueue(work, program.pipelines)
        finally:
            if space != <void *>nearby:
                free(space)

# cython: embedsignature=True, embedsignature.format=clinic
"""Dispatches of a user's own shaders."""

cimport cython
from libc.stdint cimport uint32_t

from metalrt._core.bridge cimport MRT_MAX_ARGUMENTS, MRT_MAX_BYTES, mrt_argument, mrt_dispatch
from metalrt._core.buffer cimport Buffer
from metalrt._core.hazards cimport Range
from metalrt._core.pipeline cimport Pipeline
from metalrt._core.queue cimport Queue
from metalrt._core.sink cimport Sink, Work
from metalrt._core.view cimport View, range_of

import math
import operator
import warnings

import numpy as np


cdef int _read_size(uint32_t *size, str name, value) except -1:
    try:
        given = (value,) if isinstance(value, (int, np.integer)) else value
        counts = [operator.index(count) for count in given]
    except TypeError:
        raise TypeError(f"dispatch: {name} must be a tuple of integers, got {value!r}") from None
    if not 1 <= len(counts) <= 3 or not all([0 <= count < 2**31 for count in counts]):
        raise ValueError(f"dispatch: {name} must be one to three counts, got {value!r}")
    size[0], size[1], size[2] = (*counts, 1, 1)[:3]


cdef object _read_argument(Queue queue, int index, value):
    """A Buffer of this device, or a copy of bytes."""
    if type(value) is Buffer:
        if (<Buffer>value).queue is not queue:
            raise ValueError(
                f"dispatch: argument {index} must be on {queue.device!r}, got {value.device!r}"
            )
        if not (<Buffer>value)._phantom().flags.c_contiguous:
            warnings.warn(
                f"dispatch: argument {index} is not contiguous, and a kernel gets no strides; "
                "pass its copy(), or the Buffer that it is a view of"
            )
        return value
    if not isinstance(value, (bytes, bytearray, memoryview, np.generic)):
        raise TypeError(
            f"dispatch: argument {index} must be a Buffer, bytes or a NumPy scalar, "
            f"got {type(value).__name__}"
        )
    data = value.tobytes() if isinstance(value, np.generic) else bytes(value)
    if not 0 < len(data) <= MRT_MAX_BYTES:
        raise ValueError(
            f"dispatch: argument {index} must be 1 to {MRT_MAX_BYTES} bytes long, got {len(data)}"
        )
    return data


@cython.final
cdef class Encoder:
    """Queues your own kernels, in order with the ops. Get one from `with dev.encoder()`."""

    cdef Queue queue

    def __cinit__(self, Queue queue not None):
        self.queue = queue

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.queue = None

    def dispatch(self, Pipeline pipeline not None, arguments, *, groups, threads, writes=None):
        """Queues `groups` threadgroups of `threads` threads, with argument i as [[buffer(i)]].

        An argument is a Buffer (a pointer to its first element), or bytes or a NumPy scalar (by
        value). `writes` lists the Buffers that the kernel writes, by default all; it decides the
        barriers.
        """
        cdef Queue queue = self.queue
        if queue is None:
            raise ValueError("dispatch: the encoder's `with` block has ended")
        if pipeline.context is not queue.context:
            raise ValueError(f"dispatch: pipeline must be compiled for {queue.device!r}")
        cdef mrt_dispatch dispatch
        _read_size(dispatch.groups, "groups", groups)
        _read_size(dispatch.threads, "threads", threads)
        count = math.prod(dispatch.threads)
        if not 0 < count <= pipeline.max_threads:
            raise ValueError(
                f"dispatch: threads must be 1 to {pipeline.max_threads} per group "
                f"for {pipeline.name}, got {count}"
            )
        given = list(arguments)
        if len(given) > MRT_MAX_ARGUMENTS:
            raise ValueError(
                f"dispatch: arguments must number at most {MRT_MAX_ARGUMENTS}, got {len(given)}"
            )
        values = [_read_argument(queue, i, value) for i, value in enumerate(given)]
        buffers = [value for value in values if type(value) is Buffer]
        written = buffers if writes is None else list(writes)
        for buffer in written:
            known = type(buffer) is Buffer
            if not known or (buffer.size and not any([b._may_overlap(buffer) for b in buffers])):
                raise ValueError("dispatch: writes must list Buffers among the arguments")
            if not (<Buffer>buffer).view.writable:
                raise ValueError("dispatch: writes must list only writable Buffers")

        cdef mrt_argument[MRT_MAX_ARGUMENTS] bound
        cdef Range[MRT_MAX_ARGUMENTS] ranges
        cdef const View *view
        cdef Sink sink = queue.sink("dispatch")
        for i, value in enumerate(values):
            if type(value) is bytes:
                bound[i] = mrt_argument(NULL, 0, <const char *>value, len(value))
                ranges[i] = Range(0, 0, False)
            else:
                view = &(<Buffer>value).view
                bound[i] = mrt_argument(view.handle, view.offset, NULL, 0)
                is_written = any([value._may_overlap(buffer) for buffer in written])
                ranges[i] = range_of(view, is_written)
                sink.admit((<Buffer>value).memory, is_written)
        dispatch.pipeline = pipeline.handle
        dispatch.arguments = bound
        dispatch.argument_count = len(values)

        if not math.prod(dispatch.groups):
            return
        pipelines = (pipeline,)
        sink.prepare()
        sink.hold(pipeline)
        for buffer in buffers:
            sink.hold((<Buffer>buffer).memory)
        sink.enqueue(Work(&dispatch, &ranges[0], 1, 0, False), pipelines)

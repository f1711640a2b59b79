"""Launches a kernel on a framework's stream with no plan, for parameters that never repeat."""

from libc.stdint cimport uint32_t, uint64_t

from metalrt._core.bridge cimport mrt_argument, mrt_dispatch
from metalrt._core.gpu_queue cimport GpuQueue
from metalrt._core.pipeline cimport Pipeline
from metalrt._core.sink cimport Work


def launch_group(
    GpuQueue queue not None,
    size_t stream,
    Pipeline pipeline not None,
    uint32_t threads,
    bytes params not None,
    uint64_t address,
):
    """Runs one threadgroup of a kernel that takes its parameters and one pointer."""
    cdef mrt_argument[2] arguments
    arguments[0] = mrt_argument(NULL, 0, <const char *>params, len(params))
    arguments[1] = mrt_argument(NULL, address, NULL, 0)
    cdef mrt_dispatch dispatch
    dispatch.pipeline = pipeline.handle
    dispatch.arguments = arguments
    dispatch.argument_count = 2
    dispatch.barrier = True
    dispatch.groups[:] = [1, 1, 1]
    dispatch.threads[:] = [threads, 1, 1]
    queue.run_on_stream(Work(&dispatch, NULL, 1, 0, False), <void *>stream)

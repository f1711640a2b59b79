"""Runs mx.fast.metal_kernel in the simulator, from the source that real MLX generates for it."""

import ctypes
import functools

import mlx.core as mx
import numpy as np

from metalrt.integrations._mlx.cpu import as_numpy, from_numpy
from tests.shaders.simulator import Library, dialect

# Of what MLX puts before a custom kernel, the part that a generated signature uses, and names that
# a shader could clash with. Under MLX, a function that names no variant is the fast one.
_PREAMBLE = """#include <metal_stdlib>
using namespace metal;
typedef bfloat bfloat16_t;
typedef half float16_t;
template <typename U> struct Limits {};
inline float log1p(float x) { return NAN; }
namespace metalrt { using metal::fast::fmax; using metal::fast::fmin; }
"""


@functools.cache
def _library(source):
    dialect.check(_PREAMBLE + source)
    return Library(_PREAMBLE + source)


def _exported(kernel, inputs, options):
    """The arguments of the primitive that MLX makes for a call."""
    events = []
    mx.export_function(
        events.append, lambda *arrays: kernel(inputs=arrays, stream=mx.gpu, **options), *inputs
    )
    (arguments,) = (event["arguments"] for event in events if event.get("name") == "CustomKernel")
    return arguments


def _as_on_metal(view, ensure_row_contiguous):
    """A copy with the alignment of a Metal buffer's; MLX's CPU allocator keeps a header first."""
    if ensure_row_contiguous and not view.flags.c_contiguous:
        return np.ascontiguousarray(view)
    skew = (view.ctypes.data - np.asarray(mx.zeros(1)).ctypes.data) % 16
    low, high = np.lib.array_utils.byte_bounds(view)
    memory = np.empty(skew + high - low, np.uint8)
    copy = np.ndarray(view.shape, view.dtype, memory, skew + view.ctypes.data - low, view.strides)
    ctypes.memmove(memory.ctypes.data + skew, low, high - low)
    return copy


class SimulatedKernels:
    """Stands for mx.fast.metal_kernel, and does what its evaluation does, at once."""

    def __init__(self, metal_kernel):
        self._metal_kernel = metal_kernel
        self.launches = []

    def __call__(self, **definition):
        return functools.partial(self._run, self._metal_kernel(**definition))

    def _run(self, kernel, inputs, **options):
        name, source, *rest = _exported(kernel, inputs, options)
        grid, threads, ensure_row_contiguous = np.array(rest[1:4]), rest[4:7], rest[8]
        assert not (grid % threads).any(), "MLX would launch a partial threadgroup"
        # These are views of MLX's own memory, with its offsets and strides.
        buffers = [as_numpy(array) for array in inputs]
        self.launches.append((name, buffers))
        buffers = [_as_on_metal(buffer, ensure_row_contiguous) for buffer in buffers]
        forms = zip(options["output_shapes"], options["output_dtypes"], strict=True)
        outputs = [np.empty(shape, as_numpy(mx.zeros(1, dtype)).dtype) for shape, dtype in forms]
        for output in outputs:
            fill = {None: 0xFF, 0: 0}[options["init_value"]]
            output.reshape(-1).view(np.uint8).fill(fill)
        _library(source).run(name, buffers + outputs, grid // threads, threads)
        return [from_numpy(output) for output in outputs]

"""Moves test arrays to a device with their strides, between guard zones."""

import ctypes

import numpy as np
from numpy.lib.array_utils import byte_bounds

from metalrt import _dtypes
from metalrt._cases import all_cases, map_arrays, relative_error
from metalrt._op import OPS

FLOATS = _dtypes.FLOATS
_GUARD = 256
UNDER_ASAN = hasattr(ctypes.CDLL(None), "__asan_init")
_POISON = 0xFF  # NaN in every float type, and -1 as an index


def tolerance(dtype):
    return 1e-5 if _dtypes.name_of(dtype) == "float32" else 5e-3


def cast(array, dtype):
    return np.asarray(array).astype(_dtypes.to_numpy(dtype))


def normal(rng, shape, dtype="float32", scale=1.0):
    return cast(rng.standard_normal(shape) * scale, dtype)


def get(buffer):
    """A NumPy copy of a Buffer, or of each one in a tuple or dataclass."""
    return map_arrays(np.array, buffer)


def assert_close(result, expected, limit):
    error = relative_error(get(result), expected)
    assert error <= limit, f"relative error {error:.3g} is over {limit:g}"


def assert_same_bits(first, second):
    first, second = get(first), get(second)
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    bits = f"u{first.itemsize}"
    np.testing.assert_array_equal(first.view(bits), second.view(bits))


class Guarded:
    """Copies arrays to a device. `check` proves that no byte around or between them changed."""

    def __init__(self, dev):
        self.dev = dev
        self._placed = []

    def __call__(self, value):
        """Takes an array, or arrays nested in tuples, dicts and dataclasses."""
        return map_arrays(self._place, value)

    def poisoned(self, shape, dtype="float32"):
        """An output that holds NaN."""
        array = np.empty(shape, _dtypes.to_numpy(dtype))
        array.reshape(-1).view(np.uint8)[...] = _POISON
        return self._place(array)

    def _place(self, array):
        address = array.__array_interface__["data"][0]
        low, high = byte_bounds(array) if array.size else (address, address)
        # AddressSanitizer's own guard zones begin where an allocation ends, and catch reads too.
        exact = UNDER_ASAN and self.dev.kind == "cpu" and array.size
        guard = 0 if exact else _GUARD
        start = guard + low % 16 + address - low
        image = np.full(high - low + low % 16 + 2 * guard, _POISON, np.uint8)
        layout = (array.shape, array.dtype, start, array.strides if array.size else None)
        self._view(image, *layout)[...] = array
        storage = "private" if self.dev.kind == "cuda" else "shared"
        block = self.dev.wrap(image) if exact else self.dev.array(image, storage=storage)
        self._placed.append((block, layout))
        return block._strided(array.shape, array.strides, start, array.dtype)

    @staticmethod
    def _view(image, shape, dtype, start, strides):
        return np.ndarray(shape, dtype, image, start, strides)

    def check(self):
        for block, (shape, dtype, start, strides) in self._placed:
            image = np.array(block)
            self._view(image, shape, f"u{dtype.itemsize}", start, strides)[...] = (
                256**dtype.itemsize - 1
            )
            assert (image == _POISON).all(), f"bytes outside an array of shape {shape} changed"
        self._placed.clear()


def framework_cases():
    """The doctor's cases of the ops that take PyTorch's and MLX's arrays."""
    return (case for case in all_cases() if case.op in OPS and OPS[case.op].frameworks)

"""Runs simulated kernels on NumPy arrays, with no device in between."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_uint32, c_void_p

import numpy as np

from metalrt._shading.cuda.frontend import SLOTS
from tests.shaders.simulator.toolchain import build


class Fault(Exception):
    """A kernel did something that a GPU would not forgive."""


class _Binding(ctypes.Structure):
    _fields_ = (("pointer", c_void_p), ("low", c_void_p), ("high", c_void_p))


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("bindings", _Binding * SLOTS),
        ("groups", c_uint32 * 3),
        ("threads", c_uint32 * 3),
        ("reversed", c_bool),
    )


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("arguments", c_void_p),
        ("argument_count", c_uint32),
        ("max_threads", c_uint32),
        ("threadgroup_bytes", c_uint32),
        ("program", c_void_p),
    )


class _Library(ctypes.Structure):
    _fields_ = (
        ("kernels", POINTER(_Kernel)),
        ("kernel_count", c_uint32),
        ("run", ctypes.CFUNCTYPE(c_bool, POINTER(_Kernel), POINTER(_Dispatch), c_char_p, c_size_t)),
    )


def _three(counts):
    return (*np.atleast_1d(counts).tolist(), 1, 1)[:3]


class Library:
    """The kernels of one Metal source. The options are those of `build`."""

    def __init__(self, source, **options):
        load = ctypes.CDLL(str(build(source, **options))).simulator_library
        load.restype = POINTER(_Library)
        self._library = load().contents
        kernels = self._library.kernels[: self._library.kernel_count]
        self.kernels = {kernel.name.decode(): kernel for kernel in kernels}

    def run(self, name, buffers, groups, threads, *, reverse=False):
        """Each buffer, in slot order, is an array, None, or the addresses (pointer, low, high)."""
        dispatch = _Dispatch(groups=_three(groups), threads=_three(threads), reversed=reverse)
        for slot, buffer in enumerate(buffers):
            if isinstance(buffer, np.ndarray):
                buffer = (buffer.ctypes.data, *np.lib.array_utils.byte_bounds(buffer))
            dispatch.bindings[slot] = buffer or (None, None, None)
        fault = ctypes.create_string_buffer(4096)
        if not self._library.run(self.kernels[name], dispatch, fault, len(fault)):
            raise Fault(fault.value.decode().strip())

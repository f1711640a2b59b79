"""Runs the ops' plans in an emulated process: runner.c describes what passes between them."""

import os
import struct
import subprocess
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

import metalrt
from metalrt import _dtypes
from metalrt._core.launcher import Launcher
from metalrt._core.values import Values
from metalrt._op import Op
from metalrt._plan.plan import Target
from tests.cpu.neon.toolchain import emulator_command
from tests.support.plans import layouts_of

POISON = b"\xff"  # NaN in every float type, and -1 as an index
THREADS = 3
TARGET = Target("cpu", THREADS, has_matrix=False)


class Image:
    """A copy of an array with its strides and alignment, and poison between its elements."""

    def __init__(self, array):
        address = array.ctypes.data
        low, high = byte_bounds(array) if array.size else (address, address)
        self.array, self.start, self.misalignment = array, address - low, low % 16
        self.data = bytearray(POISON * (high - low))
        self._elements(self.data)[...] = array

    def _elements(self, data, shift=0):
        array = self.array
        strides = array.strides if array.size else None
        return np.ndarray(array.shape, array.dtype, data, self.start + shift, strides)

    def update(self, data, written):
        if written:
            self.array[...] = self._elements(self.data)[...] = self._elements(data)
        assert data == self.data, f"bytes changed in or around an input of shape {self.array.shape}"


def numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def text(data):
    return numbers(len(data)) + data


def encode_dispatch(dispatch, images):
    request = text(dispatch.kernel.name.encode()) + text(dispatch.params)
    request += numbers(len(dispatch.bindings))
    for binding in dispatch.bindings:
        if binding is None:
            request += numbers(0, 0)
        else:
            request += numbers(binding.slot + 1, images[binding.slot].start + binding.offset)
    return request


def poisoned(layout):
    array = np.empty(layout.shape, _dtypes.to_numpy(layout.dtype))
    array.reshape(-1).view(np.uint8)[...] = ord(POISON)
    return array


def host_view(array, list_dtype):
    if isinstance(array, metalrt.Buffer):
        return array._host_view()
    if array is None or isinstance(array, np.ndarray):
        return array
    return (array if isinstance(array, Values) else Values("", array, list_dtype)).array


class Emulator:
    def __init__(self, *emulator_options):
        environment = {**os.environ, "METALRT_NUM_THREADS": str(THREADS), "METALRT_ISA": ""}
        command = emulator_command(*emulator_options)
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        self.instruction_set = self._receive().decode()

    @property
    def running(self):
        return self._process.poll() is None

    def close(self):
        self._process.communicate()

    def running_the_ops(self):
        return mock.patch.object(Op, "run", lambda *call: self._run(*call))

    def _run(self, op, arrays, options, out):
        cpu = metalrt.device("cpu")
        with cpu.capture():  # which makes the checks of each call, and runs nothing
            Launcher.run(op, arrays, options, out)
        slots = [*arrays, *op.outs(out)]
        views = [host_view(*pair) for pair in zip(slots, op.list_dtypes, strict=True)]
        plan = op.plan(TARGET, layouts_of(op, views), options)
        for result in plan.results:
            if result and views[result.slot] is None:
                made = poisoned(result)
                slots[result.slot] = made if isinstance(arrays[0], np.ndarray) else cpu.wrap(made)
                views[result.slot] = made
        self._launch(plan, [*views, *map(poisoned, plan.scratch)])
        return slots[-1] if len(op.results) == 1 else tuple(slots[len(arrays) :])

    def _launch(self, plan, arrays):
        images = [Image(np.empty(0) if array is None else array) for array in arrays]
        request = [numbers(len(images))]
        request += [numbers(image.misalignment) + text(image.data) for image in images]
        request += [numbers(len(plan.dispatches))]
        request += [encode_dispatch(dispatch, images) for dispatch in plan.dispatches]
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()

        message, *replies = [self._receive() for _ in range(len(images) + 1)]
        assert not message, message.decode()
        written = {*plan.written, *(tensor.slot for tensor in plan.scratch)}
        for slot, (image, reply) in enumerate(zip(images, replies, strict=True)):
            image.update(reply, slot in written)

    def _receive(self):
        header = self._process.stdout.read(8)
        assert header, f"the runner ended with status {self._process.wait()}"
        return self._process.stdout.read(*struct.unpack("<q", header))

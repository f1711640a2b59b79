"""A host whose plans run in the emulated process: runner.c describes what passes between them."""

import os
import struct
import subprocess

import numpy as np
from numpy.lib.array_utils import byte_bounds

from metalrt import _dtypes
from metalrt._cases import map_arrays
from metalrt._plan.host import Host
from metalrt._plan.plan import Target
from tests.cpu.neon.toolchain import emulator_command

POISON = b"\xff"  # NaN in every float type, and -1 as an index
THREADS = 3


class Remote:
    """A NumPy array that ops hand to a NeonHost. It has as much of a Buffer as op tests use."""

    def __init__(self, host, array):
        self._metalrt_host = host
        self.array = array
        self.shape, self.dtype, self.strides = array.shape, array.dtype, array.strides

    def __array__(self, dtype=None, copy=None):
        return np.array(self.array, dtype, copy=copy)

    def __getitem__(self, index):
        return Remote(self._metalrt_host, np.asarray(self.array[index]))

    def reshape(self, *shape):
        return Remote(self._metalrt_host, self.array.reshape(*shape))

    def swapaxes(self, first, second):
        return Remote(self._metalrt_host, self.array.swapaxes(first, second))

    def copy_from(self, data):
        self.array[...] = np.asarray(data)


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

    def to_array(self):
        memory = np.empty(len(self.data) + 16, np.uint8)
        copy = self._elements(memory, (self.misalignment - memory.ctypes.data) % 16)
        copy[...] = self.array
        return copy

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


class NeonHost(Host):
    target = Target("cpu", THREADS, has_matrix=False, has_bfloat=True)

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

    def __call__(self, value):
        """Copies arrays, nested or not, as the `put` fixture does."""
        return map_arrays(lambda array: Remote(self, Image(array).to_array()), value)

    def poisoned(self, shape, dtype="float32"):
        array = np.empty(shape, _dtypes.to_numpy(dtype))
        array.reshape(-1).view(np.uint8)[...] = ord(POISON)
        return Remote(self, array)

    def describe(self, remote):
        array = remote.array
        strides = [stride // array.itemsize for stride in array.strides]
        return array.ctypes.data, array.shape, strides, _dtypes.name_of(array.dtype)

    def empty(self, shape, dtype):
        return self.poisoned(shape, dtype)

    def upload(self, values):
        return self(values)

    def launch(self, plan, arrays):
        arrays = [*arrays, *(self.empty(tensor.shape, tensor.dtype) for tensor in plan.scratch)]
        images = [Image(np.empty(0) if remote is None else remote.array) for remote in arrays]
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

"""What is particular to the CUDA back end. These tests need an NVIDIA GPU."""

import ctypes
import itertools
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import metalrt
from metalrt._device import open_device

SOURCE = """
kernel void spin(device uint *x [[buffer(0)]], constant uint &rounds [[buffer(1)]]) {
    uint value = x[0];
    for (uint i = 0; i < rounds; ++i)
        value = (value ^ (value >> 7)) * 747796405u + i;
    x[0] = value;
}

kernel void stray(device uint *x [[buffer(0)]]) {
    x[1ul << 44] = 1;
}
"""


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_new_thread_works_and_is_left_without_a_context(cuda):
    def work():
        x = cuda.array(np.arange(64, dtype=np.float32), storage="private")
        return np.array(x), current_context()

    with ThreadPoolExecutor(1) as pool:
        values, context = pool.submit(work).result()
    np.testing.assert_array_equal(values, np.arange(64))
    assert context is None


def test_a_device_that_is_not_there(cuda):
    with pytest.raises(metalrt.NoDeviceError, match="no CUDA device 99"):
        open_device("cuda", 99)


def test_pageable_memory_is_not_wrapped(cuda):
    with pytest.raises(ValueError, match="page-locked"):
        cuda.wrap(np.zeros(4096, np.float32))


@pytest.mark.parametrize("width", [1, 3, 9])
def test_each_stage_of_a_graph_waits_for_all_of_the_one_before(cuda, width):
    stages = [cuda.zeros((width, 1 << 16), "int32", storage="private") for _ in range(5)]
    with cuda.capture() as graph:
        for source, target in itertools.pairwise(stages):
            for row in range(width):
                target[row].copy_from(source[(row + 1) % width])
    for seed in range(3):
        values = np.arange(width << 16, dtype=np.int32).reshape(width, -1) + seed
        stages[0].copy_from(values)
        graph.replay()
        np.testing.assert_array_equal(np.array(stages[-1]), np.roll(values, -4, 0))


def test_a_long_kernel_is_waited_for_and_timed(cuda):
    spin, x = cuda.compile(SOURCE).pipeline("spin"), cuda.zeros((1,), "uint32")
    with cuda.capture() as graph, cuda.encoder() as encoder:
        encoder.dispatch(spin, [x, struct.pack("I", 1 << 20)], groups=(1,), threads=(1,))
    graph.replay()
    assert x.numpy()[0] != 0
    assert graph._device_seconds() > 1e-4


def test_a_fault_on_the_gpu_is_raised_by_the_next_wait(cuda):
    """CUDA cannot recover from one, so it happens in another process."""
    script = f"""
import metalrt
dev = metalrt.device("cuda")
stray, x = dev.compile({SOURCE!r}).pipeline("stray"), dev.zeros((1,), "uint32")
with dev.encoder() as encoder:
    encoder.dispatch(stray, [x], groups=(1,), threads=(1,))
try:
    dev.synchronize()
except metalrt.ExecutionError as error:
    print(error)
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, "")
    assert "illegal" in child.stdout

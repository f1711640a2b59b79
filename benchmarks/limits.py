"""Measures how fast the device can move memory and do arithmetic."""

import ctypes
import functools
import platform
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import metalrt
from benchmarks import timing
from benchmarks.harness import Timed

_LARGE = 512 << 20


@functools.cache
def _loops():
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "limits.so")
        source = Path(__file__).with_name("limits.c")
        flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


@functools.cache
def _cpu_rate(loop, size):
    """The best rate of a loop on all the device's threads, which share `size` bytes."""
    dev = metalrt.device("cpu")
    threads = dev._registry.target.cores
    function = getattr(_loops(), loop)
    function.restype = ctypes.c_double
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]
    arrays = [dev.zeros(size // threads // 4).numpy() for _ in range(threads)]
    repeats = 10_000_000 if loop.startswith("multiply") else max(1, 4 * _LARGE // size)

    def once(pool):
        start = time.perf_counter()
        done = sum(pool.map(lambda x: function(x.ctypes.data, x.nbytes, repeats), arrays))
        return done / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return max(once(pool) for _ in range(3))


@functools.cache
def _gpu_bandwidth(dev):
    source, target = (dev.zeros(_LARGE // 2, storage="private") for _ in range(2))
    copy = Timed(lambda: target.copy_from(source), verify=None)
    return 2 * source.nbytes / timing.device_seconds(copy, dev)


@functools.cache
def _gpu_flops(dev, matrix):
    """The rate of the platform's own large matrix product."""
    side = 4096
    if dev.kind == "cuda":
        import torch

        x = torch.randn(side, side, device="cuda").to(torch.bfloat16 if matrix else torch.float32)
        x @ x  # cuBLAS cannot start up inside a capture
        return 2 * side**3 / timing.device_seconds(Timed(lambda: x @ x, None, "torch"), dev)
    import mlx.core as mx

    x = mx.random.normal((side, side)).astype(mx.float16 if matrix else mx.float32)
    mx.eval(x @ x)
    start = time.perf_counter()
    mx.eval([x @ x for _ in range(4)])
    return 4 * 2 * side**3 / (time.perf_counter() - start)


def bandwidth(dev, footprint, writes=True):
    """Bytes a second. The CPU's depends on which cache the footprint fits."""
    if dev.kind != "cpu":
        return _gpu_bandwidth(dev)
    step = 1 << max(footprint.bit_length() - 2, 16)  # so that near sizes share a measurement
    size = min(max(footprint // step, 1) * step, _LARGE)
    loops = ["read_memory", "read_streams"] + ["update_memory"] * writes
    return max(_cpu_rate(loop, size) for loop in loops)


def flops(case):
    if case.dev.kind != "cpu":
        return _gpu_flops(case.dev, case.matrix)
    return _cpu_rate("multiply_bytes" if case.quantised else "multiply_add", 1 << 20)


def floor(case):
    """The least time for one call, whether "memory" or "arithmetic" sets it, and at what rate."""
    floors = []
    if case.bytes:
        rate = bandwidth(case.dev, int(case.footprint or case.bytes), not case.quantised)
        floors.append((case.bytes / rate, "memory", rate))
    if case.flops:
        rate = flops(case)
        floors.append((case.flops / rate, "arithmetic", rate))
    return max(floors, default=None)

"""Users' own shaders give the same results on Metal and on CUDA."""

import re
import struct
from pathlib import Path

import numpy as np
import pytest

import metalrt
from tests.support.arrays import cast, normal

SOURCE = Path(__file__).with_name("user_shaders.metal").read_text()
_libraries = {}


def pipeline(dev, name):
    if dev not in _libraries:
        _libraries[dev] = dev.compile(SOURCE)
    return _libraries[dev].pipeline(name)


def run(dev, name, arguments, groups=(1,), threads=(1,)):
    with dev.encoder() as encoder:
        encoder.dispatch(pipeline(dev, name), arguments, groups=groups, threads=threads)


def test_a_struct_is_passed_as_bytes(gpu, rng):
    x = normal(rng, 100)
    y = gpu.zeros((128,), "float32")
    run(gpu, "affine", [gpu.array(x), y, struct.pack("ffI", 2, 1, 100)], (2,), (64,))
    np.testing.assert_array_equal(y.numpy(), np.pad(2 * x + 1, (0, 28)))


def test_constants_of_any_size_and_unused_slots(gpu):
    out, table = gpu.zeros((4,), "uint32"), gpu.array(np.array([7, 8], np.uint32))
    run(gpu, "constants", [out, struct.pack("II", 1, 2), table, struct.pack("I", 3), table])
    assert out.numpy().tolist() == [1, 2, 3, 8]


def test_positions_in_three_dimensions(gpu):
    out = gpu.zeros((6, 8, 16, 4), "uint32")
    run(gpu, "positions", [out], (2, 2, 3), (8, 4, 2))
    z, y, x = np.indices((6, 8, 16))
    index = x % 8 + 8 * (y % 4) + 32 * (z % 2)
    group = x // 8 + 10 * (y // 4) + 100 * (z // 2)
    expected = np.stack([group, index, index % 32, index // 32], -1)
    np.testing.assert_array_equal(out.numpy(), expected)


def test_threadgroup_memory_and_barriers(gpu, rng):
    x = rng.integers(-9, 9, (3, 512)).astype(np.float32)
    sums = gpu.zeros((3,), "float32")
    run(gpu, "row_sums", [gpu.array(x), sums], (3,), (128,))
    np.testing.assert_array_equal(sums.numpy(), x.sum(1))


@pytest.mark.parametrize(("count", "threads"), [(32, 32), (22, 32), (10, 10)])
def test_simd_group_functions_cover_the_live_lanes(gpu, rng, count, threads):
    x = rng.integers(-99, 99, count).astype(np.int32)
    out = gpu.zeros((count, 16), "float32")
    run(gpu, "lanes", [gpu.array(x), out, struct.pack("I", count)], threads=(threads,))
    before = x.cumsum() - x
    columns = [x.sum(), x.max(), x.min()] * 2 + [np.bitwise_or.reduce(x & 0xFF), x.cumsum()]
    columns += [before, before, -x[::-1], x[np.arange(count) ^ 1], x[0], (x > 0).sum(), 1, 0]
    np.testing.assert_array_equal(out.numpy(), np.stack(np.broadcast_arrays(*columns), -1))


def test_atomics(gpu, rng):
    x = rng.integers(0, 2**32, 256, np.uint32)
    counts = gpu.zeros((17,), "uint32")
    run(gpu, "histogram", [gpu.array(x), counts], (4,), (64,))
    assert counts.numpy().tolist() == [*np.bincount(x % 16, minlength=16), x.max()]


def test_vectors_swizzles_and_math(gpu, rng):
    v = normal(rng, (32, 4))
    out = gpu.zeros((32, 10, 4), "float32")
    run(gpu, "vectors", [gpu.array(v), out], threads=(32,))
    x, y, z, w = v.T
    rounded = cast(cast(x, "bfloat16"), "float32")
    expected = [
        v[:, ::-1] * [1, 2, 3, 4],
        np.stack([w, y + z, y, w + w], -1),
        abs(v),
        v.clip(-0.5, 0.5),
        np.stack([x, y, np.exp(z), np.exp(w)], -1),
        np.tanh(v) + (v * v + 1) ** -0.5,
        v.astype(np.float16) * np.float16(0.25) + np.float16(1),
        np.floor(v * 4) // 2,
        v < 0,
        np.stack([(v > 1).any(1), x == x, rounded, np.maximum(x, y) + 0.25], -1),
    ]
    np.testing.assert_allclose(out.numpy(), np.stack(expected, 1), rtol=2e-6, atol=5e-7)


def test_arithmetic_is_that_of_an_apple_gpu(gpu):
    x = np.array([2.0**-70, 1 + 2.0**-12, -1 - 2.0**-11, 2.0**24], np.float32)
    out = gpu.zeros((5,), "float32")
    run(gpu, "arithmetic", [gpu.array(x), out])
    flushed, fused, single_precision, infinity, bit_counts = out.numpy()
    assert (flushed, fused, single_precision) == (0, 2.0**-24, 0)
    assert (infinity, bit_counts) == (np.inf, 2407)


def test_a_strided_view_gets_a_warning(gpu):
    x = gpu.zeros((5, 2))
    with pytest.warns(UserWarning, match="argument 1 is not contiguous"):
        run(gpu, "arithmetic", [gpu.zeros(4), x[:, 0]])


def test_a_refused_shader_shows_the_compilers_log(gpu):
    with pytest.raises(metalrt.CompileError, match="undeclared_name"):
        gpu.compile("kernel void k(device int *x) { x[0] = undeclared_name; }").pipeline("k")


def test_an_unknown_kernel_is_named(gpu):
    with pytest.raises(metalrt.CompileError, match="absent"):
        pipeline(gpu, "absent")


def test_cuda_refuses_what_it_cannot_pass(cuda):
    x, params = cuda.zeros((4,), "float32"), struct.pack("ffI", 1, 1, 4)
    mistakes = {
        "argument 0 is a pointer": ([bytes(8), x, params], (1,), (4,)),
        "argument 2 is a constant reference": ([x, x, x], (1,), (4,)),
        "argument 2 must have 12 bytes, got 8": ([x, x, params[:8]], (1,), (4,)),
        "takes 3 arguments, got 2": ([x, x], (1,), (4,)),
        r"groups\[1\] must be at most 65535": ([x, x, params], (1, 65536), (4,)),
        r"threads\[2\] must be at most 64": ([x, x, params], (1,), (1, 1, 128)),
        "threads must be 1 to 1024": ([x, x, params], (1,), (2048,)),
    }
    for message, (arguments, groups, threads) in mistakes.items():
        with pytest.raises(ValueError, match=message):
            run(cuda, "affine", arguments, groups, threads)
    assert not x.numpy().any()


def test_the_manuals_example(gpu, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "shaders.md").read_text()
    (example,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    monkeypatch.setenv("METALRT_DEVICE", gpu.kind)
    before = gpu.counters.dispatches
    exec(example, {})
    assert gpu.counters.dispatches == before + 1

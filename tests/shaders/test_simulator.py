import concurrent.futures
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from metalrt import CompileError
from tests.shaders.simulator import Fault, Library, build

pytestmark = pytest.mark.linux

HEADER = "#include <metal_stdlib>\nusing namespace metal;\n"


def kernel(body, kind="float"):
    """A library whose kernel `f` has `body` on line 4."""
    return (
        f"{HEADER}kernel void f(const device {kind} *x, device {kind} *y, "
        f"uint i [[thread_position_in_grid]], uint lane [[thread_index_in_simdgroup]]) "
        f"{{\n{body}\n}}"
    )


def run(body, x, *, groups=1, threads=None, reverse=False, **options):
    y = np.zeros_like(x)
    kind = {"float32": "float", "int32": "int"}[x.dtype.name]
    library = Library(kernel(body, kind), **options)
    library.run("f", [x, y], groups, threads or len(x) // groups, reverse=reverse)
    return y


@pytest.mark.parametrize("reverse", [False, True])
def test_simd_group_functions(rng, reverse):
    x = rng.integers(-99, 99, 32).astype(np.int32)
    lanes = np.arange(32)
    expected = {
        "simd_sum(v)": x.sum(),
        "simd_min(v)": x.min(),
        "simd_max(uint(v))": x.view(np.uint32).max().view(np.int32),
        "simd_max(half(v))": x.max(),
        "simd_sum(float2(v, 1)).y": 32,
        "simd_or(v & 0x55)": np.bitwise_or.reduce(x & 0x55),
        "simd_and(v | 6)": np.bitwise_and.reduce(x | 6),
        "simd_xor(v)": np.bitwise_xor.reduce(x),
        "simd_product(1 + int(lane < 3))": 8,
        "simd_prefix_inclusive_sum(v)": x.cumsum(),
        "simd_prefix_exclusive_sum(float(v))": x.cumsum() - x,
        "simd_prefix_exclusive_product(-1.0f)": (-1) ** lanes,
        "simd_broadcast(v, 5)": x[5],
        "simd_broadcast_first(v)": x[0],
        "simd_shuffle(short(v), 31 - lane)": x[::-1],
        "simd_shuffle_xor(v, 4)": x[lanes ^ 4],
        "simd_shuffle_up(v, 3)": np.r_[x[:3], x[:-3]],
        "simd_shuffle_down(v, 3)": np.r_[x[3:], x[-3:]],
        "simd_shuffle_rotate_up(v, 3)": np.roll(x, 3),
        "simd_shuffle_rotate_down(v, 3)": np.roll(x, -3),
        "simd_vote::vote_t(simd_ballot(v > 0))": np.packbits(x > 0, bitorder="little").view("i4"),
        "simd_any(lane == 7) + 2 * simd_all(lane != 7) + 4 * simd_all(true)": 5,
        "quad_sum(v)": x.reshape(8, 4).sum(1).repeat(4),
        "quad_broadcast(v, 2)": x[2::4].repeat(4),
        "simd_is_first()": lanes == 0,
    }
    body = "".join(f"y[{32 * n} + i] = int({call});" for n, call in enumerate(expected))
    y = np.zeros((len(expected), 32), np.int32)
    Library(kernel(f"int v = x[i]; {body}", "int")).run("f", [x, y], 1, 32, reverse=reverse)
    for row, (call, value) in zip(y, expected.items(), strict=True):
        assert np.array_equal(row, np.broadcast_to(value, 32)), call


def test_matrices_load_multiply_and_store(rng):
    body = """simdgroup_float8x8 a, b, sum(2.0f);
        simdgroup_load(a, x, 16, ulong2(8, 0));
        simdgroup_load(b, x, 16, ulong2(0, 0), true);
        simdgroup_multiply_accumulate(sum, a, b, sum);
        simdgroup_store(sum, y, 16);"""
    x = rng.integers(-9, 9, (8, 16)).astype(np.float32)
    assert np.array_equal(run(body, x, threads=32)[:, :8], x[:, 8:] @ x[:, :8].T + 2 * np.eye(8))
    with pytest.raises(CompileError, match="does not support simdgroup_matrix"):
        build(kernel(body), matrix=False)


def test_sixteen_bit_floats_round_after_each_operation(rng):
    x = rng.standard_normal(64).astype(np.float32)
    body = "y[i] = i < 32 ? float(half(x[i]) * 1.7h + 0.3h) : float(bfloat(x[i]));"
    halves = x[:32].astype(np.float16) * np.float16(1.7) + np.float16(0.3)
    assert np.array_equal(
        run(body, x), np.r_[halves.astype("f4"), x[32:].astype(ml_dtypes.bfloat16)]
    )
    with pytest.raises(CompileError, match="bfloat"):
        build(kernel(body), bfloat=False)


def test_subnormals_are_flushed_for_the_shader_alone():
    x = np.array([1e-40, 1e-20], np.float32)
    assert run("y[i] = i ? x[i] * x[i] : float(x[i] > 0.0f);", x).tolist() == [0, 0]
    assert x[1] * x[1] > 0


def test_threadgroup_memory_and_variables_start_as_nan():
    body = """threadgroup float shared[2]; float own[2]; own[i & 1] = 1;
        y[i] = i < 2 ? shared[0] : own[1 - (i & 1)]; shared[0] = 1;"""
    assert np.isnan(run(body, np.zeros(4, np.float32), groups=4)).all()


def test_lanes_and_threadgroups_run_in_either_order():
    body = "y[1 + i] = atomic_fetch_add_explicit((device atomic_int *)y, 1, memory_order_relaxed);"
    x = np.zeros(129, np.int32)
    assert run(body, x, groups=2, threads=64)[1:].tolist() == list(range(128))
    assert run(body, x, groups=2, threads=64, reverse=True)[:0:-1].tolist() == list(range(128))


def test_kernels_are_described():
    library = Library(
        "[[kernel, max_total_threads_per_threadgroup(2 * 32)]] void f(device int *y) {"
        "threadgroup int a[5], b[4]; y[0] = a[y[1]] + b[y[2]]; }\nkernel void g() {}"
    )
    facts = [
        (k.argument_count, k.max_threads, k.threadgroup_bytes) for k in library.kernels.values()
    ]
    assert facts == [(1, 64, 48), (0, 1024, 0)]


SHARED = "threadgroup float s[64];"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
MISTAKES = {
    "y[i + 1] = 0;": "out of bounds: write of 4 bytes at byte 256 of y",
    "y[i] = x[int(i) - 1];": "out of bounds: read of 4 bytes at byte -4 of x",
    "y[i] = x[ulong(i) << 40];": "out of bounds: read",
    "((device float *)x)[i] = 1;": "of x, which has 256 read-only bytes",
    "float a[4] = {}; y[i] = a[i];": "an index is outside its array",
    f"{SHARED} threadgroup float *p = s; p[i + 1] = 1; {BARRIER} y[i] = s[i];": "of a thread",
    "*(device float4 *)(y + 1) = x[i];": "misaligned write of 16 bytes",
    "y[i] = 7 / i;": "division by zero",
    "y[i] = 1u << i;": "a shift by",
    f"{SHARED} s[i] = 1; y[i] = s[i ^ 32];": "race",
    f"{SHARED} s[i] = 1; y[i] = simd_sum(x[i]); y[i] += s[i ^ 1];": "race",
    f"{SHARED} s[i] = 1; simdgroup_barrier(mem_flags::mem_threadgroup); y[i] = s[i ^ 32];": "race",
    f"{SHARED} s[i] = 1; threadgroup_barrier(mem_flags::mem_device); y[i] = s[i ^ 32];": "race",
    f"{SHARED} s[i] = x[i]; {BARRIER} y[i] = s[0]; s[i] = 2;": "race",
    f"if (i >= 32) return; {BARRIER}": "divergent threads: .* barrier on line 4, .* has returned",
    f"if (lane < 5) y[i] = simd_sum(1.0f); {BARRIER}": "divergent threads: .* SIMD-group function",
}


@pytest.mark.parametrize(("body", "message"), MISTAKES.items(), ids=range(len(MISTAKES)))
def test_mistakes_fault_in_both_orders(body, message):
    for reverse in (False, True):
        with pytest.raises(Fault, match=message) as fault:
            run(body, np.zeros(64, np.float32), reverse=reverse)
        assert "divergent" in message or "program_source:4" in str(fault.value)


def test_neighbouring_bytes_and_ordered_accesses_do_not_race():
    body = f"""threadgroup uchar s[64]; s[i] = i; simdgroup_barrier(mem_flags::mem_threadgroup);
        y[i] = s[i ^ 1]; {BARRIER} y[i] += s[i ^ 32];"""
    lanes = np.arange(64)
    assert np.array_equal(run(body, np.zeros(64, np.int32)), (lanes ^ 1) + (lanes ^ 32))


def test_threads_may_build_and_run_at_once():
    x = np.arange(4096, dtype=np.int32)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run, "y[i] = simd_max(x[i]);", x, groups=32) for _ in range(8)]
    assert all(np.array_equal(done.result(), x | 31) for done in runs)


def test_address_sanitizer_names_the_line():
    """It sees what the simulator's own checks cannot: a pointer that leaves a local array."""
    source = kernel("float a[4] = {}; thread float *p = a; p[i] = x[i]; y[i] = a[i & 3];")
    script = (
        "import sys, numpy as np; from tests.shaders.simulator import Library\n"
        "library, x = Library(sys.argv[1]), np.ones(8, 'f')\n"
        "library.run('f', [x, x.copy()], 1, 4); print('in bounds', flush=True)\n"
        "library.run('f', [x, x.copy()], 1, 5)"
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run(
        [sys.executable, "-c", script, source],
        env=environment,
        cwd=root,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "in bounds\n"
    assert "stack-buffer-overflow" in done.stderr
    assert "program_source:4" in done.stderr


def test_contraction_can_be_turned_on(monkeypatch):
    body = "const float square = x[0] * x[0];\ny[i] = square + x[1];"
    x = np.array([1 + 2.0**-12, -1 - 2.0**-11], np.float32)
    for setting, expected in (("0", 0), ("1", 2.0**-24)):
        monkeypatch.setenv("METALRT_SIMULATOR_CONTRACT", setting)
        assert run(body, x)[0] == expected

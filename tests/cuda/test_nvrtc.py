"""Every shader compiles for NVIDIA GPUs, and the results are cached. None of this needs a GPU."""

import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from metalrt import CompileError
from metalrt._plan.plan import Target
from metalrt._shading.cuda import nvrtc
from metalrt._shading.cuda.source import cuda_source
from metalrt._shading.kernels import Kernel, metal_source, signatures
from tests.shaders.simulator.dialect import library
from tests.shaders.simulator.instantiations import instantiations

pytestmark = pytest.mark.linux

HOPPER = Target("cuda", 132, has_matrix=True)
TURING = Target("cuda", 40, has_matrix=False)
SOURCE = "kernel void fill(device int *x [[buffer(0)]]) { x[0] = 7; }"


def ptx(source):
    return nvrtc.compile_program(cuda_source(source), "sm_90").ptx


def compile_all(kernels, architecture):
    """As one program, unoptimised: that is many times quicker and refuses the same instructions."""
    if kernels:
        source = cuda_source(library(kernels))
        cubin = nvrtc.compile_program(source, architecture, "--Ofast-compile=max").cubin
        assert cubin.startswith(b"\x7fELF")
        for kernel in kernels:
            assert f"\0{kernel.entry_name}\0".encode() in cubin


@pytest.mark.parametrize("name", sorted(signatures()))
def test_every_instantiation_compiles(name):
    kernels = [kernel for kernel in instantiations(HOPPER) if kernel.name == name]
    older = [kernel for kernel in instantiations(TURING) if kernel.name == name]
    assert kernels or older, "no case of the doctor reaches this kernel"
    compile_all(kernels, "sm_90")
    # The oldest card has kernels of its own, and other branches of the prelude.
    compile_all([kernel for kernel in older if kernel not in kernels] or older[:1], "sm_75")


def test_the_documented_subset_compiles_to_single_precision():
    code = ptx(Path(__file__).parents[1].joinpath("shaders/user_shaders.metal").read_text())
    assert not re.search(r"\.f64\b", code)


def test_vectors_move_in_one_access_and_arithmetic_is_not_contracted():
    code = ptx("kernel void k(device float4 *y, const device float4 *x) { *y = *x * *x + 0.1; }")
    assert re.findall(r"(?:ld|st)\.global\S*?(\.v4)?\.[fbu]32", code) == [".v4", ".v4"]
    assert "mul.rn.ftz.f32" in code and "fma" not in code


@pytest.mark.parametrize("store", ["v.xy[0] = 5", "v.xy.x = 5", "SET(v.xy)", "v.xyz.xy = 5"])
def test_a_store_that_a_swizzle_would_lose_is_refused(store):
    source = "#define SET(x) x = 5\nkernel void k(device float4 &v) { %s; }"
    with pytest.raises(CompileError, match=r"shader\(2\): error"):
        ptx(source % store)


def test_members_named_like_swizzles_are_told_from_swizzles():
    code = ptx("""
        struct A { union { float2 xy; int i; }; int zw : 4; float yx() { return 1; } };
        template <typename T> struct B { T a, xy; T f(T wz) const { return wz + this->xy; } };
        kernel void k(device float2 *out) {
            struct { float2 yy; } local = {float2(1, 2)};
            float4 v = float4(3, 4, 5, 6);
            A a = {};
            a.xy = v.xy + local.yy.yy;
            a.zw = 2;
            const B<float2> b = {0, a.xy.yx * a.zw * a.yx()};
            *out = b.f(v.wz) + b.xy;
        }""")
    stored = re.findall(r"0[fF]([0-9A-F]{8})", code)
    assert sorted(stored) == sorted(struct.pack(">f", x).hex().upper() for x in (30, 25))


def test_only_cuda_is_told_of_a_limit_of_32_threads():
    kernel = Kernel("strided_copy", ("uint",), 32)
    source = metal_source(kernel)
    assert "max_total_threads_per_threadgroup(64)" in source and "at_simd, 32u}" in source
    assert "__launch_bounds__(32)" in cuda_source(metal_source(kernel, "cuda"))


def test_an_error_points_at_its_line():
    source = "/* one\n two */\nkernel void k(device float *x) {\n    x[0] = 0.5 * missing;\n}"
    with pytest.raises(CompileError, match=r"shader\(4\): error: .*missing"):
        nvrtc.compile_cubin(source, "sm_90")


def test_an_unknown_architecture_is_named():
    with pytest.raises(CompileError, match="sm_11"):
        nvrtc.compile_cubin(SOURCE, "sm_11")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache in tmp_path, and a list that grows with each run of the compiler."""
    runs, original = [], nvrtc.compile_program
    monkeypatch.setenv("METALRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvrtc, "compile_program", lambda *args: runs.append(1) or original(*args))
    return runs


def test_another_process_fills_the_cache(compiles):
    script = f"from metalrt._shading.cuda.nvrtc import *; compile_cubin({SOURCE!r}, 'sm_90')"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert nvrtc.compile_cubin(SOURCE, "sm_90").startswith(b"\x7fELF")
    assert not compiles


def test_the_key_covers_source_card_and_compiler(compiles, monkeypatch):
    calls = [(SOURCE, "sm_90"), (SOURCE.replace("7", "8"), "sm_90"), (SOURCE, "sm_80")]
    assert len({nvrtc.compile_cubin(*call) for call in calls * 2}) == len(compiles) == 3
    monkeypatch.setattr(nvrtc, "_compiler_identity", lambda: "a later release")
    nvrtc.compile_cubin(*calls[0])
    assert len(compiles) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-100], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(compiles, tmp_path, damage):
    cubin = nvrtc.compile_cubin(SOURCE, "sm_90")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [nvrtc.compile_cubin(SOURCE, "sm_90") for _ in range(2)] == [cubin] * 2
    assert len(compiles) == 2
    assert list(tmp_path.iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_is_done_without(compiles, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("METALRT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert nvrtc.compile_cubin(SOURCE, "sm_90").startswith(b"\x7fELF")

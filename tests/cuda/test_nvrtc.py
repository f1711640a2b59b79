"""Every shader compiles for NVIDIA GPUs, and the results are cached. None of this needs a GPU."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from metalrt import CompileError, NoDeviceError
from metalrt._plan.plan import Target
from metalrt._shading.cuda import nvrtc
from metalrt._shading.cuda.source import cuda_source
from metalrt._shading.kernels import metal_source, signatures
from tests.shaders.simulator.instantiations import instantiations

pytestmark = pytest.mark.linux

HOPPER = Target("cuda", 132, has_matrix=True)
TURING = Target("cuda", 40, has_matrix=False)
SOURCE = "kernel void fill(device int *x [[buffer(0)]]) { x[0] = 7; }"


def ptx(source):
    return nvrtc.compile_program(cuda_source(source), "sm_90").ptx


def compile_for_hopper(kernel):
    return nvrtc.compile_cubin(metal_source(kernel), "sm_90")


def compile_for_turing(kernel):
    """Unoptimised, which is several times quicker and refuses the same instructions."""
    source = cuda_source(metal_source(kernel))
    return nvrtc.compile_program(source, "sm_75", "--Ofast-compile=max").cubin


def compile_all(kernels, compile_one):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for kernel, cubin in zip(kernels, pool.map(compile_one, kernels), strict=True):
            assert cubin.startswith(b"\x7fELF") and f"\0{kernel.entry_name}\0".encode() in cubin


@pytest.mark.parametrize("name", sorted(signatures()))
def test_every_instantiation_compiles(name):
    kernels = [kernel for kernel in instantiations(HOPPER) if kernel.name == name]
    older = [kernel for kernel in instantiations(TURING) if kernel.name == name]
    assert kernels or older, "no case of the doctor reaches this kernel"
    compile_all(kernels, compile_for_hopper)
    # The oldest card has kernels of its own, and other branches of the prelude.
    compile_all(
        [kernel for kernel in older if kernel not in kernels] or older[:1], compile_for_turing
    )


def test_the_documented_subset_compiles_to_single_precision():
    code = ptx(Path(__file__).parents[1].joinpath("shaders/user_shaders.metal").read_text())
    assert not re.search(r"\.f64\b", code)


def test_vectors_move_in_one_access_and_arithmetic_is_not_contracted():
    code = ptx("kernel void k(device float4 *y, const device float4 *x) { *y = *x * *x + 0.1; }")
    assert re.findall(r"(?:ld|st)\.global\S*?(\.v4)?\.[fbu]32", code) == [".v4", ".v4"]
    assert "mul.rn.ftz.f32" in code and "fma" not in code


def test_an_error_points_at_its_line():
    source = "/* one\n two */\nkernel void k(device float *x) {\n    x[0] = 0.5 * missing;\n}"
    with pytest.raises(CompileError, match=r"shader\(4\): error: .*missing"):
        nvrtc.compile_cubin(source, "sm_90")


def test_an_unknown_architecture_is_named():
    with pytest.raises(CompileError, match="sm_11"):
        nvrtc.compile_cubin(SOURCE, "sm_11")


def test_without_nvrtc_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(nvrtc, "_LIBRARY", "libabsent.so")
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(NoDeviceError, match=r"metalrt\[cuda\]"):
        nvrtc.check_available()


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

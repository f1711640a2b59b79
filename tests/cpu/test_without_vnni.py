"""Skylake's servers have AVX-512 but not VNNI, so they take the integer products from AVX2."""

import os
import shlex
import subprocess

import numpy as np
import pytest

from bridge.build import Unit, compile_units, library_units
from metalrt import ops, reference
from tests.cpu.neon import emulator, toolchain
from tests.ops.linear.matrices import matrix
from tests.support.arrays import assert_close, assert_same_bits, normal
from tests.support.devices import open_device

pytestmark = pytest.mark.linux


def _runner_that_sees_avx512(folder):
    """With the one kernel that the test needs, as the package compiles it."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    only_products = "-UMRT_KERNELS", "-DMRT_KERNELS(X)=X(products)"
    units = [
        unit._replace(flags=unit.flags + only_products * unit.source.endswith("cpu/backend.c"))
        for unit in library_units("linux", "x86_64")
        if "/kernels/" not in unit.source or unit.source.endswith("/products.cpp")
    ]
    units.append(Unit("tests/cpu/neon/runner.c", "runner.o", ("-Ibridge",)))
    (folder / "level.c").write_text("int __wrap_mrt_cpu_avx_level(void) { return 2; }")
    inputs = *compile_units(compiler, units, folder), folder / "level.c"
    link = "-Wl,--wrap=mrt_cpu_avx_level", "-pthread", "-ldl", "-lm", "-o", folder / "runner"
    subprocess.run([*compiler, *inputs, *link], check=True)
    return folder / "runner"


def test_the_products_use_vnni_only_where_it_exists(rng, tmp_path, monkeypatch):
    """The emulated core has no AVX-512 at all, so it would stop at any of that build's code."""
    core = "max,-avx512f,-avx512vnni"
    command = [toolchain.find_tool("qemu-x86_64"), "-cpu", core, _runner_that_sees_avx512(tmp_path)]
    monkeypatch.setattr(emulator, "emulator_command", command.copy)
    host = emulator.Emulator()
    assert host.instruction_set == "avx512"
    cpu, avx2, x = open_device("cpu"), open_device("cpu-avx2"), normal(rng, (3, 256))
    for kind in ("Q4_K", "Q8_0"):  # VNNI alone reads the bytes of Q8_0 as unsigned
        (weight, values), (native, _) = (
            matrix(np.random.default_rng(0), kind, (33, 256), dev) for dev in (cpu, avx2)
        )
        with host.running_the_ops():
            result = ops.linear(x, weight)
        assert_close(result, reference.linear(x, values), 1e-2)
        assert_same_bits(result, ops.linear(avx2.array(x), native))
    host.close()

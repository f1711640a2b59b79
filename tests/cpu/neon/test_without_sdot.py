"""Linux also runs on arm64 processors that lack sdot, such as a Raspberry Pi 4's."""

import subprocess

import pytest

from bridge.build import Unit, compile_units, library_units
from metalrt import ops, reference
from tests.cpu.neon import emulator, toolchain
from tests.ops.linear.matrices import matrix
from tests.support.arrays import assert_close, normal

pytestmark = [pytest.mark.linux, pytest.mark.slow]


def _runner_for_linux():
    """With the one kernel that the test needs, and no GPU."""
    compiler = toolchain.find_tool("clang-22", "clang"), "--target=aarch64-linux-gnu"
    units = [
        unit._replace(flags=(*unit.flags, "-UMRT_KERNELS", "-DMRT_KERNELS(X)=X(products)", "-O1"))
        for unit in library_units("linux", "aarch64")
        if "/kernels/" not in unit.source or unit.source.endswith("/products.cpp")
        if "/cuda/" not in unit.source
    ]
    units.append(Unit("tests/cpu/neon/runner.c", "runner.o", ("-Ibridge",)))
    folder = toolchain.FOLDER.with_name("neon-linux")
    link = "-static", "-fuse-ld=lld", "-pthread", "-lm", "-o", folder / "runner"
    subprocess.run([*compiler, *compile_units(compiler, units, folder), *link], check=True)
    return folder / "runner"


def test_the_products_use_sdot_only_where_it_exists(rng, monkeypatch):
    runner, qemu = _runner_for_linux(), toolchain.find_tool("qemu-aarch64")
    (weight, values), x = matrix(rng, "Q4_K", (33, 256)), normal(rng, (3, 256))
    results = []
    for core in ("cortex-a72", toolchain.EMULATED_CORE):
        monkeypatch.setattr(emulator, "emulator_command", [qemu, "-cpu", core, runner].copy)
        host = emulator.Emulator()
        with host.running_the_ops():
            results.append(ops.linear(x, weight))
        host.close()
        assert host.instruction_set == "neon"
        assert_close(results[-1], reference.linear(x, values), 1e-2)
    # The baseline rounds its multiply-adds twice, so other bits show that another build ran.
    assert (results[0] != results[1]).any()

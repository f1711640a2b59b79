"""Builds the runner for the M1's instructions, from the sources and flags of the macOS wheel."""

import functools
import shutil
import subprocess
from pathlib import Path

from bridge.build import ROOT, Unit, compile_units, library_units, metal_units

FOLDER = ROOT / ".cache" / "neon"
LINK_MAP = FOLDER / "runner.map"
# A plain char is signed on macOS, unlike on Linux for Arm.
TARGET = ("--target=aarch64-linux-gnu", "-mcpu=apple-m1", "-fsigned-char")
# This core traps instructions that are newer than the M1's.
EMULATED_CORE = "neoverse-n1"


def find_tool(*names):
    for name in names:
        if path := shutil.which(name):
            return path
    raise FileNotFoundError(f"{names[0]} is not installed; scripts/test installs it")


@functools.cache
def build_runner():
    compiler = (find_tool("clang-22", "clang"), *TARGET)
    units = library_units("darwin", "arm64")
    # Leaving the baseline kernels out halves the build, and none can then stand in for NEON's.
    baseline = [unit for unit in units if "-DMRT_ISA_BASELINE" in unit.flags]
    absent = [f"-Wl,--defsym=mrt_kernel_{Path(unit.source).stem}_baseline=0" for unit in baseline]
    units = [unit for unit in units if unit not in baseline + metal_units()]
    units.append(Unit("tests/cpu/neon/runner.c", "runner.o", ("-O2", "-Wall", "-Ibridge")))
    objects = compile_units(compiler, units, FOLDER)
    runner = FOLDER / "runner"
    link = ("-static", "-fuse-ld=lld", "-pthread", "-lm", f"-Wl,-Map={LINK_MAP}", "-o", runner)
    subprocess.run([*compiler, *objects, *absent, *link], check=True)
    return runner


def emulator_command(*options):
    return [find_tool("qemu-aarch64"), "-cpu", EMULATED_CORE, *options, build_runner()]

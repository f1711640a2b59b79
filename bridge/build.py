"""The native sources and their flags, for setup.py and for every other build of them."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
MACOS_FLOOR = "14.0"
FRAMEWORKS = ("Metal", "Foundation", "CoreGraphics", "IOKit")
EXTENSION_DEFINES = (("NPY_NO_DEPRECATED_API", "NPY_1_25_API_VERSION"),)
EXTENSION_FLAGS = ("-O2", "-g0")
CYTHON_DIRECTIVES = {"language_level": 3, "auto_pickle": False, "binding": False, "cdivision": True}

# No contraction: equal bits between code paths come from explicit fused multiply-adds.
_COMMON = ("-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-ffp-contract=off")
_INCLUDES = ("-Ibridge", "-Ishaders")
_WRAPPER = Path("bridge/cpu/kernels/unit.cpp")
_LANGUAGES = {
    ".c": ("-std=gnu11",),
    ".m": ("-std=gnu11", "-fobjc-arc", "-fblocks", "-fno-objc-exceptions"),
    # These keep the library free of the C++ run-time library.
    ".cpp": ("-std=c++17", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
}
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
_INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {"avx2": _AVX2, "avx512": _AVX512},
    "arm64": {"neon": ()},
}
# A family that includes vector_dot.h also uses integer dot products, where they are an extension.
# A processor without it runs them from the set before. Every Mac with Apple silicon has sdot.
_DOT_FLAGS = {
    ("linux", "avx512"): ("-mavx512vnni", "-DMRT_NEEDS_DOT"),
    ("darwin", "avx512"): ("-mavx512vnni", "-DMRT_NEEDS_DOT"),
    ("linux", "neon"): ("-march=armv8.2-a+dotprod", "-DMRT_NEEDS_DOT"),
}


class Unit(NamedTuple):
    """One run of the compiler. Paths are relative to ROOT."""

    source: str
    object: str
    flags: tuple[str, ...]
    wrapper: str = ""  # a file that includes the source, and is compiled in its place


def _find(*patterns: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for p in patterns for path in ROOT.glob(p))


def _unit(source: str, flags: Sequence[str] = (), variant: str = "") -> Unit:
    name = source.replace("/", "_") + (f".{variant}" if variant else "") + ".o"
    return Unit(source, name, (*_COMMON, *_LANGUAGES[Path(source).suffix], *_INCLUDES, *flags))


def mac_environment(environment: Mapping[str, str], machine: str) -> dict[str, str]:
    """The variables that make setuptools build for, and name the wheel after, one kind of Mac.

    Left alone it follows Python's own build, which may be universal2 or for an older system.
    """
    machines = re.findall(r"-arch\s+(\w+)", environment.get("ARCHFLAGS", "")) or [machine]
    if len(set(machines)) != 1:
        raise SystemExit("metalrt builds for one processor at a time: set ARCHFLAGS='-arch arm64'")
    wanted = environment.get("MACOSX_DEPLOYMENT_TARGET") or MACOS_FLOOR
    major = max(int(version.partition(".")[0]) for version in (wanted, MACOS_FLOOR))
    return {
        "ARCHFLAGS": f"-arch {machines[0]}",
        "MACOSX_DEPLOYMENT_TARGET": f"{major}.0",
        "_PYTHON_HOST_PLATFORM": f"macosx-{major}.0-{machines[0]}",
    }


def metal_units() -> list[Unit]:
    return [_unit(source) for source in _find("bridge/metal/*.m")]


def library_units(system: str, machine: str) -> list[Unit]:
    """What libmetalrt is made of, for `system` "darwin" or "linux"."""
    extra = _INSTRUCTION_SETS.get("arm64" if machine == "aarch64" else machine, {})
    kernels = _find("bridge/cpu/kernels/*/*.cpp")
    names = " ".join(f"X({Path(source).stem})" for source in kernels)
    table = (f"-DMRT_KERNELS(X)={names}",)
    files = map(Path, (*kernels, *_find("bridge/cpu/kernels/*/*.h")))
    dot_families = {file.parent for file in files if b"vector_dot.h" in (ROOT / file).read_bytes()}

    units = [_unit(source) for source in _find("bridge/*.c")]
    units += [_unit(source, table) for source in _find("bridge/cpu/*.c", "bridge/cpu/*.cpp")]
    for isa, flags in {"baseline": (), **extra}.items():
        defines = (f"-DMRT_ISA_{isa.upper()}", "-fno-math-errno")
        for source in kernels:
            dot = Path(source).parent in dot_families
            extension = _DOT_FLAGS.get((system, isa), ()) if dot else ()
            symbol = f"-DMRT_SYMBOL=mrt_kernel_{Path(source).stem}_{isa}"
            included = f'-DMRT_SOURCE="{Path(source).relative_to(_WRAPPER.parent)}"'
            unit = _unit(source, (*flags, *extension, *defines, symbol, included), isa)
            units.append(unit._replace(wrapper=str(_WRAPPER)))
    if system == "darwin":
        return units + metal_units()
    return units + [_unit(source) for source in _find("bridge/cuda/*.c")]


def library_name(system: str) -> str:
    return "libmetalrt.dylib" if system == "darwin" else "libmetalrt.so"


def library_link_flags(system: str) -> list[str]:
    name = library_name(system)
    if system == "darwin":
        frameworks = [word for framework in FRAMEWORKS for word in ("-framework", framework)]
        return ["-dynamiclib", f"-Wl,-install_name,@rpath/{name}", "-lobjc", *frameworks]
    return ["-shared", f"-Wl,-soname,{name}", "-Wl,-z,defs", "-pthread", "-ldl", "-lm"]


def extension_sources() -> dict[str, str]:
    """The Cython source of each extension module."""
    return {f"metalrt._core.{Path(s).stem}": s for s in _find("metalrt/_core/*.pyx")}


def extension_link_flags(system: str) -> list[str]:
    """The extension modules find the library in metalrt/lib."""
    origin = "@loader_path" if system == "darwin" else "$ORIGIN"
    return ["-lmetalrt", f"-Wl,-rpath,{origin}/../lib"]


def _is_current(target: Path, command: str) -> bool:
    try:
        if target.with_suffix(".command").read_text() != command:
            return False
        rule = target.with_suffix(".d").read_text().partition(": ")[2]
        inputs = [path.replace("\\ ", " ") for path in re.findall(r"(?:\\ |[^\s\\])+", rule)]
        return all((ROOT / path).stat().st_mtime < target.stat().st_mtime for path in inputs)
    except OSError:
        return False


def compile_units(compiler: Sequence[str], units: Sequence[Unit], folder: Path) -> list[str]:
    """Compiles the units that are out of date, in parallel, and returns all their objects."""
    folder.mkdir(parents=True, exist_ok=True)

    def compile_unit(unit: Unit) -> str:
        target = folder.resolve() / unit.object
        source = unit.wrapper or unit.source
        command = [*compiler, *unit.flags, "-MMD", "-c", source, "-o", str(target)]
        if not _is_current(target, repr(command)):
            subprocess.run(command, cwd=ROOT, check=True)
            target.with_suffix(".command").write_text(repr(command))
        return str(target)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_unit, units))

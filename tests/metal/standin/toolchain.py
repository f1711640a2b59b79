"""Builds the real bridge and the stand-in into one shared library."""

import fcntl
import hashlib
import importlib.util
import subprocess
from pathlib import Path

from bridge.build import ROOT, Unit, compile_units, metal_units

CLANG = "clang-22"
FOLDER = Path(__file__).resolve().parent
CACHE = ROOT / ".cache" / "standin"
INCLUDE = f"-I{FOLDER / 'include'}"

# ObjFW's is the one runtime of GCC's family for which clang has ARC.
BRIDGE_FLAGS = ("-fobjc-runtime=objfw", "-O1", "-g", "-Werror", INCLUDE)
_STANDIN_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-O1", "-g", "-fPIC", "-fvisibility=hidden"),
    *("-fobjc-runtime=gcc", "-fblocks", "-fno-objc-exceptions"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-objc-missing-super-calls", "-Wno-unused-value"),
    *(INCLUDE, "-Itests/shaders/simulator"),
)
_WRAPPED = ("__objc_exec_class", "pthread_cond_timedwait", "getpagesize")


def metalrt_folder():
    """Where the package is, found without importing it."""
    return Path(importlib.util.find_spec("metalrt").origin).parent


def bridge_units():
    return [u._replace(flags=u.flags + BRIDGE_FLAGS) for u in metal_units()]


def _standin_units():
    return [
        Unit(f"tests/metal/standin/{path.name}", f"{path.name}.o", _STANDIN_FLAGS)
        for path in sorted(FOLDER.glob("*.m"))
    ]


def objects(flags=()):
    """Compiles what is out of date. Each set of extra flags has a folder of its own."""
    folder = CACHE / hashlib.sha256(repr(tuple(flags)).encode()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        units = bridge_units() + _standin_units()
        return compile_units([CLANG, *flags], units, folder)


def link(inputs, target, library_folder=None):
    """Links objects into a library that needs libmetalrt, by default the package's own."""
    folder = library_folder or metalrt_folder() / "lib"
    command = [CLANG, "-shared", *inputs, "-o", target, *(f"-Wl,--wrap={s}" for s in _WRAPPED)]
    command += [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmetalrt", "-lobjc", "-lBlocksRuntime"]
    subprocess.run(command, check=True)
    return target


def build(flags=(), library_folder=None):
    """The path of the library. `flags`, such as a sanitizer's, apply to every source."""
    inputs = objects(flags)
    digest = hashlib.sha256(str(library_folder or metalrt_folder()).encode())
    for path in inputs:
        digest.update(Path(path).read_bytes())
    target = Path(inputs[0]).with_name(f"libstandin-{digest.hexdigest()[:16]}.so")
    with open(target.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            link(inputs, target.with_suffix(".part"), library_folder).rename(target)
    return target

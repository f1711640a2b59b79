"""Compiles shaders for the simulator, and keeps the results on disk by their content."""

import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from metalrt._errors import CompileError
from tests.shaders.simulator.source import library_source

HERE = Path(__file__).parent
CLANG = "clang++-22"

_MACHINE = [
    "-mavx2",
    "-mfma",
    "-mf16c",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fPIC",
    "-fno-plt",
]
_NO_LIBRARY = ["-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"]

# How clang is made to read C++ as Metal's compiler does.
LANGUAGE = [
    *("-nostdlibinc", "-ffreestanding", "-flax-vector-conversions=none"),
    *("-Xclang", "-cl-single-precision-constant", "-fexcess-precision=16"),
    *("-Wno-everything", "-Werror=return-type", "-Werror=c++11-narrowing", "-Werror=vla"),
    "-Werror=global-constructors",
    *_NO_LIBRARY,
]
_SHADER = [
    *LANGUAGE,
    *_MACHINE,
    *("-std=c++17", "-O1", "-gline-tables-only", "-fno-strict-aliasing", "-fwrapv"),
    "-ftrivial-auto-var-init=pattern",  # NaN in an uninitialised variable
]
_CHECKED = [
    "-fsanitize=thread",
    "-fno-sanitize-thread-func-entry-exit",
    *("-Xclang", "-fsanitize=thread,array-bounds,integer-divide-by-zero,shift-exponent"),
    *("-Xclang", "-fsanitize-minimal-runtime"),
]
_SANITIZED = ["-fsanitize=address", "-fsanitize-address-use-after-return=never"]

_HOOKS = [
    *(
        f"__tsan_{kind}{size}"
        for kind in ("read", "write", "unaligned_read", "unaligned_write")
        for size in (1, 2, 4, 8, 16)
    ),
    *(f"__tsan_{name}" for name in ("init", "memset", "memcpy", "memmove")),
    *(
        f"__ubsan_handle_{name}_minimal_abort"
        for name in ("out_of_bounds", "divrem_overflow", "shift_out_of_bounds")
    ),
]


def run_tool(*command, text=None, check=True):
    """Runs a compiler or linker. With `check`, a failure raises CompileError with its log."""
    # A sanitizer that is preloaded into the tests would slow the tool down, and report its leaks.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment)
    if check and done.returncode:
        raise CompileError(done.stderr)
    return done


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def cached(path, make):
    """`path`, after one thread of one process has made it with `make(temporary_path)`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = Path(f"{path}.{os.getpid()}")
                make(partial)
                partial.rename(path)
    return path


@functools.cache
def workshop():
    """A cache folder for this version of the simulator, with a copy of its sources.

    A precompiled header holds its sources' paths and times, which differ between checkouts.
    """
    compiler = shutil.which(CLANG)
    if compiler is None:
        raise FileNotFoundError(f"the shader simulator needs {CLANG}; scripts/test installs it")
    files = [HERE / "simulator.h", *sorted(HERE.glob("include/*")), *sorted(HERE.glob("runtime/*"))]
    version = digest(
        os.stat(compiler).st_size, _SHADER, _CHECKED, _SANITIZED, *map(Path.read_bytes, files)
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    copy = functools.partial(shutil.copytree, HERE, ignore=shutil.ignore_patterns("*.py", "__py*"))
    return cached(cache / "metalrt-simulator" / version, copy)


def with_header(name, flags, *, bfloat, matrix):
    """The flags, and those that put a precompiled header of include/ before the source."""
    include = workshop() / "include"
    flags = [
        *flags,
        f"-I{include}",
        f"-DSIMULATE_BFLOAT={bfloat:d}",
        f"-DSIMULATE_MATRIX={matrix:d}",
    ]
    header = cached(
        workshop() / f"{digest(name, flags)}.pch",
        lambda path: run_tool(CLANG, *flags, "-xc++-header", include / name, "-o", path),
    )
    return [*flags, "-include-pch", header]


def _build_runtime(path):
    run_tool(
        *(CLANG, "-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", *_MACHINE, *_NO_LIBRARY),
        *('-DSYMBOLIZER="llvm-symbolizer-22"', "-shared", "-nostdlib++", "-Wl,-Bsymbolic"),
        *sorted(workshop().glob("runtime/*.cpp")),
        *("-o", path),
    )


def build(source, *, bfloat=True, matrix=True, sanitize=None):
    """The path of a library that runs the kernels of `source`. Raises CompileError with the log.

    `bfloat` and `matrix` say what the GPU supports. With `sanitize`, AddressSanitizer checks the
    shader's accesses in place of the simulator; the default is whether this process has it loaded.
    Metal may fuse a multiply and an add; here METALRT_SIMULATOR_CONTRACT=1 fuses all that it can.
    """
    if sanitize is None:
        sanitize = hasattr(ctypes.CDLL(None), "__asan_init")
    code = library_source(source)
    if os.environ.get("METALRT_SIMULATOR_CONTRACT") == "1":
        code = f"#pragma clang fp contract(fast)\n{code}"

    def make(path):
        flags = [*_SHADER, *(_SANITIZED if sanitize else _CHECKED)]
        flags = with_header("prelude.h", flags, bfloat=bfloat, matrix=matrix)
        runtime = cached(workshop() / "runtime.so", _build_runtime)
        run_tool(CLANG, *flags, "-c", "-xc++", "-", "-o", f"{path}.o", text=code)
        try:
            link = [] if sanitize else ["-zdefs", *(f"--wrap={name}" for name in _HOOKS)]
            run_tool(
                "ld", "-shared", "-Bsymbolic", "-o", path, f"{path}.o", runtime, *link, "-lm", "-lc"
            )
        finally:
            os.unlink(f"{path}.o")

    return cached(workshop() / f"{digest(code, bool(bfloat), bool(matrix), sanitize)}.so", make)

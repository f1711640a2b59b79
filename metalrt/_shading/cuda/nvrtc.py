"""Compiles Metal source for NVIDIA GPUs with NVRTC, which needs no GPU."""

import ctypes
import functools
import glob
import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

from metalrt._errors import CompileError, NoDeviceError
from metalrt._shading.cuda import disk_cache
from metalrt._shading.cuda.source import cuda_source

_LIBRARY = "libnvrtc.so.13"

# The arithmetic of an Apple GPU with fast math off: subnormals flushed, and nothing contracted.
_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--minimal",
    "--no-cache",  # its own cache would start the driver
    "--ftz=true",
    "--fmad=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--disable-warnings",
)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def _candidates() -> Iterator[str]:
    """NVIDIA's wheel, then the loader's own search, then the toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield os.path.join(folder, "cu13", "lib", _LIBRARY)
    yield _LIBRARY
    yield os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64", _LIBRARY)


def _load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    # NVRTC opens its built-ins by name, which finds them only if they are loaded or on the path.
    if folder := os.path.dirname(path):
        for builtins in glob.glob(os.path.join(glob.escape(folder), "libnvrtc-builtins.so.*.*")):
            ctypes.CDLL(builtins)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _candidates():
        try:
            return _load(path)
        except OSError:
            continue
    raise NoDeviceError(
        f"the CUDA device compiles its kernels with NVRTC, but {_LIBRARY} was not found; "
        "install the `cuda` extra: pip install 'metalrt[cuda]'"
    )


def check_driver(driver: ctypes.CDLL) -> None:
    """Raises NoDeviceError unless NVRTC is there and the driver, not yet started, runs its code."""
    _library()
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < 13000:
        raise NoDeviceError(
            "the NVIDIA driver must be release 580 or later, for CUDA 13, but this one is for "
            f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
        )


def check_card(architecture: str) -> None:
    """Raises NoDeviceError unless NVRTC can compile for it."""
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(known)
    if architecture not in [f"sm_{number}" for number in known]:
        raise NoDeviceError(
            f"NVRTC compiles for sm_{min(known)} to sm_{max(known)}, but the card is {architecture}"
        )


@functools.cache
def _compiler_identity() -> str:
    """NVRTC reports no patch level, so the size of its file stands in for one."""
    library, major, minor = _library(), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    size = os.path.getsize(library._name) if os.path.isabs(library._name) else 0
    return f"NVRTC {major.value}.{minor.value} {size}"


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    if size.value:
        getattr(_library(), f"nvrtcGet{kind}")(program, content)
    return content.raw


def _text(program: ctypes.c_void_p, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")


def compile_program(source: str, architecture: str, *options: str) -> Compiled:
    """Runs NVRTC on CUDA C++, with no cache."""
    library, program = _library(), ctypes.c_void_p()
    words = [word.encode() for word in (f"--gpu-architecture={architecture}", *_OPTIONS, *options)]
    status = library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"shader", 0, None, None
    )
    try:
        status = status or library.nvrtcCompileProgram(
            program, len(words), (ctypes.c_char_p * len(words))(*words)
        )
        log = _text(program, "ProgramLog")
        if status:
            reason = library.nvrtcGetErrorString(status).decode()
            raise CompileError(f"NVRTC refused the shader for {architecture} ({reason}):\n{log}")
        return Compiled(_output(program, "CUBIN"), _text(program, "PTX"), log)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def compile_cubin(msl_source: str, architecture: str) -> bytes:
    """Machine code for a card such as "sm_90", in which each kernel keeps its name.

    Raises CompileError with the compiler's log.
    """
    source = cuda_source(msl_source)
    key = "\n".join((_compiler_identity(), architecture, *_OPTIONS, source))
    return disk_cache.cached(key, lambda: compile_program(source, architecture).cubin)

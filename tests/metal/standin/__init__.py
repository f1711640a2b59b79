"""A strict stand-in for Apple's Metal, under the real bridge. Shaders run in the simulator.

conftest.py loads it on Linux, which makes "metal" a device like any other, and fails any test
that breaks one of Metal's rules or leaks. A subprocess that breaks a rule exits with status 70.

    with standin.playing(macos=14, max_threads=832):
        dev = metalrt.Device("metal")

    subprocess.run([sys.executable, "-m", "metalrt", "doctor"], env=standin.environment(family=5))
"""

import contextlib
import ctypes
import json
import os
import sys
from collections import Counter

# Whether device "metal" is the stand-in here, and not Apple's.
IN_USE = sys.platform == "linux" and not os.environ.get("METALRT_TEST_PORTABLE")

PERSONALITY = (
    "macos",  # 15; 14 lacks residency sets and mathMode
    "family",  # 7, an M1; 6 lacks simdgroup_matrix, and 5 lacks bfloat too
    "paravirtual",  # a virtual machine's GPU, which has simdgroup_matrix whatever its family
    "cores",  # 32; -1 if the IORegistry does not list them
    "working_set",  # 12 GiB
    "max_threads",  # 1024, for pipelines made from now on
    "simd_width",  # 32
    "default_device",  # True; False as over SSH
    "listed_device",  # True; False as in a sandbox
    "fail_allocations",
    "refuse_shaders",
    "refuse_command_buffers",  # a queue returns nil
    # Those committed meanwhile run nothing, and fail: 2 by the watchdog, and 3 for lack of memory.
    "fail_command_buffers",
    "stalled",  # the GPU starts nothing, so waits do not end
)
COUNTERS = (
    *("command_buffers", "encoders", "barriers", "dispatches", "bindings"),  # ever made
    *("unfinished", "resident_bytes"),  # now
)
_HELD_BY_HANDLES = ("Device", "Buffer", "Pipeline", "Queue", "Fence", "ResidencySet")
_STORAGE_MODES = {"shared": 0, "managed": 1, "private": 2}

_library = None


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p, ctypes.c_long, ctypes.c_void_p, ctypes.c_size_t)
def _compile(source, features, answer, size):
    try:
        from tests.metal.standin.shaders import compile_source

        compiled, text = compile_source(source.decode(), features)
    except BaseException as error:  # nothing may unwind through C
        compiled, text = False, f"the simulator's tool chain failed: {error!r}"
    data = text.encode()[: size - 1] + b"\0"
    ctypes.memmove(answer, data, len(data))
    return compiled


def load(path=None):
    """Loads the stand-in. libmetalrt looks for its back ends once, so this has to come first."""
    global _library
    if _library is not None:
        return
    if any(name.startswith("metalrt._core.") for name in sys.modules):
        raise RuntimeError("the stand-in Metal must be loaded before metalrt is imported")
    if path is None:
        from tests.metal.standin import toolchain

        path = toolchain.build()
    _library = ctypes.CDLL(str(path))
    _library.standin_get.restype = ctypes.c_long
    _library.standin_new_buffer.restype = ctypes.c_void_p
    _library.standin_buffer_memory.restype = ctypes.c_void_p
    _library.standin_use_compiler(_compile)


def loaded():
    return _library is not None


def _check(personality):
    if unknown := set(personality) - set(PERSONALITY):
        raise TypeError(f"the stand-in cannot play {sorted(unknown)}")


def play(**personality):
    """Changes the personality of every Metal device in the process, and returns the old values."""
    _check(personality)
    before = {name: _library.standin_get(name.encode()) for name in personality}
    for name, value in personality.items():
        _library.standin_set(name.encode(), ctypes.c_long(value))
    return before


@contextlib.contextmanager
def playing(**personality):
    """Plays a personality for a block. A device reads its facts when it is opened."""
    before = play(**personality)
    try:
        yield
    finally:
        play(**before)


def environment(library=None, **personality):
    """The environment of a Python subprocess whose default device is "metal".

    On a Mac that is the real one, which has no personalities.
    """
    _check(personality)
    variables = {**os.environ, "METALRT_DEVICE": "metal"}
    if IN_USE:
        site = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
        paths = filter(None, (site, os.environ.get("PYTHONPATH")))
        variables["PYTHONPATH"] = os.pathsep.join(paths)
        settings = {"library": str(library or _library._name), **personality}
        variables["METALRT_STANDIN"] = json.dumps(settings)
    return variables


def counters():
    return Counter({name: _library.standin_get(name.encode()) for name in COUNTERS})


def _text_from(function):
    text = ctypes.create_string_buffer(8192)
    function(text, ctypes.c_size_t(len(text)))
    return text.value.decode(errors="replace")


def take_violations():
    """The breaches of Metal's rules since the last call."""
    return _text_from(_library.standin_take_violations).splitlines()


def live_objects():
    """How many Objective-C objects of each class are alive."""
    _library.standin_settle()
    pairs = (item.split("=") for item in _text_from(_library.standin_live).split())
    return Counter({name: int(count) for name, count in pairs})


def leaks():
    """The live objects that no handle accounts for."""
    unfinished = counters()["unfinished"]
    live = live_objects()
    held = Counter({name: live[name] for name in _HELD_BY_HANDLES})
    held["Encoder"] = live["Queue"]
    held["CommandBuffer"] = live["Queue"] + unfinished
    return live - held


def buffer_memory(handle):
    """The address of an MTLBuffer's bytes, whatever its storage mode."""
    return _library.standin_buffer_memory(ctypes.c_void_p(handle))


@contextlib.contextmanager
def foreign_buffer(size, storage="shared", other_gpu=False):
    """The handle of an MTLBuffer that another library made, and releases after the block."""
    mode = ctypes.c_ulong(_STORAGE_MODES[storage])
    handle = _library.standin_new_buffer(ctypes.c_size_t(size), mode, ctypes.c_bool(other_gpu))
    try:
        yield handle
    finally:
        _library.objc_release(ctypes.c_void_p(handle))

"""What the command line tells of the GPU's compiler, for which a first answer waits seconds."""

import time

from metalrt._device import _opened


def seconds() -> float:
    """How long this process has waited for kernels to compile."""
    return sum(dev._registry.seconds for dev in list(_opened.values()))


def clock() -> float:
    """A clock that leaves those waits out, for measuring tokens a second."""
    return time.perf_counter() - seconds()


def status() -> str:
    """How far the compiler has got, or "" if it is idle. Any thread may ask."""
    for dev in list(_opened.values()):
        if (done := len(dev._registry)) < dev._registry.wanted:
            return f"compiling kernels: {done} of {dev._registry.wanted}"
    return ""

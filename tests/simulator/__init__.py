"""Runs Metal shaders on the CPU, strictly. simulator.h is the interface of what `build` makes."""

from tests.simulator.library import Fault, Library
from tests.simulator.toolchain import build

__all__ = ["Fault", "Library", "build"]

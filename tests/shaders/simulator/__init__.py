"""Runs Metal shaders on the CPU, strictly. simulator.h is the interface of what `build` makes."""

from tests.shaders.simulator.library import Fault, Library
from tests.shaders.simulator.toolchain import build

__all__ = ["Fault", "Library", "build"]

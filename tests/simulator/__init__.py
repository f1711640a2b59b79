"""Runs Metal shaders on the CPU, strictly. simulator.h is the interface of what `build` makes."""

from tests.simulator.toolchain import build

__all__ = ["build"]

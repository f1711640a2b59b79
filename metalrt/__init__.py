"""A kernel runtime for LLM decode loops on Apple silicon."""

import importlib as _importlib
import typing as _typing

from metalrt._batch import Batch
from metalrt._core.buffer import Buffer
from metalrt._core.graph import Graph
from metalrt._device import Device, device, devices
from metalrt._errors import (
    AllocationError,
    CaptureError,
    CompileError,
    ExecutionError,
    MetalRTError,
    NoDeviceError,
)

if _typing.TYPE_CHECKING:
    from metalrt import ops

__version__ = "0.1.0"

__all__ = [
    "AllocationError",
    "Batch",
    "Buffer",
    "CaptureError",
    "CompileError",
    "Device",
    "ExecutionError",
    "Graph",
    "MetalRTError",
    "NoDeviceError",
    "device",
    "devices",
    "ops",
]


def __getattr__(name: str) -> object:
    if name in ("ops", "reference"):  # loaded on first use, to keep `import metalrt` quick
        return _importlib.import_module(f"metalrt.{name}")
    raise AttributeError(f"module 'metalrt' has no attribute {name!r}")

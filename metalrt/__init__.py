"""A kernel runtime for LLM decode loops on Apple silicon."""

import importlib as _importlib
import typing as _typing

try:
    _importlib.import_module("metalrt._core.context")
except ModuleNotFoundError as _error:
    if _error.name != "metalrt._core.context":
        raise
    raise ImportError(
        f"Python found metalrt's unbuilt source in {__path__[0]}: start it in another folder to "
        "use the installed package, or build here with `pip install -e .`"
    ) from None

from metalrt._batch import Batch
from metalrt._core.buffer import Buffer
from metalrt._core.encoder import Encoder
from metalrt._core.graph import Graph
from metalrt._core.pipeline import Pipeline
from metalrt._device import Device, device, devices
from metalrt._errors import (
    AllocationError,
    CaptureError,
    CompileError,
    ExecutionError,
    MetalRTError,
    NoDeviceError,
)
from metalrt._registry import Library

__version__ = "0.1.0"

__all__ = [
    "AllocationError",
    "Batch",
    "Buffer",
    "CaptureError",
    "CompileError",
    "Device",
    "Encoder",
    "ExecutionError",
    "Graph",
    "Library",
    "MetalRTError",
    "NoDeviceError",
    "Pipeline",
    "device",
    "devices",
    "ops",
]

if _typing.TYPE_CHECKING:
    from metalrt import models as models
    from metalrt import ops
    from metalrt import reference as reference
else:

    def __getattr__(name: str) -> object:
        if name in ("models", "ops", "reference"):  # on first use, to keep `import metalrt` quick
            return _importlib.import_module(f"metalrt.{name}")
        raise AttributeError(f"module 'metalrt' has no attribute {name!r}")

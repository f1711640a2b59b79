"""Written by scripts/kernels from the sources of family `runtime`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout

class CopyParams(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    source_start: int = 0
    target_start: int = 0
    shape: tuple[int, ...] = ()
    source_stride: tuple[int, ...] = ()
    target_stride: tuple[int, ...] = ()
    axes: int = 0
    unit: int = 0

class CastParams(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    source_dtype: int = 0
    target_dtype: int = 0

class UploadParams(NamedTuple):
    count: int = 0  # type: ignore[assignment]
    words: tuple[int, ...] = ()

@shader(CastParams)
def cast(*, source: Layout | None, target: Layout | None) -> None: ...

@shader(CopyParams)
def strided_copy(*, Unit: str, source: Layout | None, target: Layout | None) -> None: ...

@shader(UploadParams)
def upload(*, target: Layout | None) -> None: ...

@cpu_kernel(CastParams, "source", "target!")
def cpu_cast(*, source: Layout | None, target: Layout | None) -> None: ...

@cpu_kernel(CopyParams, "source", "target!")
def cpu_strided_copy(*, source: Layout | None, target: Layout | None) -> None: ...

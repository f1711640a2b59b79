"""Written by scripts/kernels from the sources of family `runtime`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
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

def cast(p: Dispatches, params: CastParams, groups: Grid, threads: int, *, source: Layout | None,
        target: Layout | None) -> None:
    pointers = [source, target]
    p.launch("cast", [], params, pointers, groups, threads)

def strided_copy(p: Dispatches, params: CopyParams, groups: Grid, threads: int, *, Unit: str,
        source: Layout | None, target: Layout | None) -> None:
    pointers = [source, target]
    p.launch("strided_copy", [Unit], params, pointers, groups, threads)

def upload(p: Dispatches, params: UploadParams, groups: Grid, threads: int, *,
        target: Layout | None) -> None:
    pointers = [target]
    p.launch("upload", [], params, pointers, groups, threads)

def cpu_cast(p: Dispatches, params: CastParams, *, source: Layout | None,
        target: Layout | None) -> None:
    pointers = [source, target]
    p.on_cpu("cast", params, pointers, [1])

def cpu_strided_copy(p: Dispatches, params: CopyParams, *, source: Layout | None,
        target: Layout | None) -> None:
    pointers = [source, target]
    p.on_cpu("strided_copy", params, pointers, [1])

"""Chooses the kernel that attends on a GPU, and its tile sizes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from metalrt._plan.layout import ceil_div
from metalrt._plan.plan import Target
from metalrt.ops._attention import kernels

_TILE = 16
_DISPATCH_WORK = 24_000  # products of a query and a key, for each core
_NARROW = ("float16", "bfloat16")


class Variant(NamedTuple):
    """A kernel, with all its template arguments but `Dim`."""

    launch: Callable[..., None]
    threads: int
    rows: int  # of a threadgroup
    keys: int  # that it takes at a time
    resident: int  # the threadgroups that keep a core busy


class _Tiling(NamedTuple):
    """As in shaders/attention/tiles.metal."""

    width: int
    simds: int = 4
    row_tiles: int = 1
    key_tiles: int = 2
    stages: int = 2
    held: bool = True


def _tiling(target: Target, pitch: int, rows: int) -> _Tiling:
    """More rows in a threadgroup share its loads of keys, and fewer leave less to merge."""
    if not target.tensor_cores:
        # Factors are floats, so a SIMD group holds 64 columns. The rest keeps within 32 KB.
        width = pitch // 64
        simds = 8 if width > 1 and width * ceil_div(rows, _TILE) > 4 else 4
        return _Tiling(width, simds, key_tiles=1 if width > 1 else 2, stages=1 if width > 4 else 2)
    if pitch == 512:
        return _Tiling(4, simds=4 if rows <= 256 else 8, key_tiles=1)
    if pitch == 256:
        return _Tiling(4 if rows <= 48 else 2)
    if rows < 1024:
        return _Tiling(4 if rows <= pitch // 4 else 1)
    # Threadgroup memory is the limit here, and two tiles of rows halve what is read from it.
    return _Tiling(1, row_tiles=2) if pitch == 64 else _Tiling(1, row_tiles=2, stages=1, held=False)


def takes_tiles(
    target: Target, dtype: str | None, pitch: int, tokens: int, group: int, keys: int
) -> bool:
    """Whether `tokens` that share their keys, with `group` heads each, take the matrix kernel.

    `keys` is the most that all sequences and KV heads can have together.
    """
    few = tokens * group * ceil_div(pitch, kernels.SLICE) <= kernels.VECTOR_SIMDS
    # Where matrices run on the ordinary ALUs, padding a token's heads to a tile only adds work.
    # Elsewhere it must repay one more dispatch.
    short = keys * group * pitch <= _DISPATCH_WORK * target.cores
    padded = tokens == 1 and group < 12 and (short or not target.tensor_cores)
    return target.has_matrix and dtype in _NARROW and not few and not padded


def tiles(target: Target, dtype: str, pitch: int, rows: int) -> Variant:
    width, simds, row_tiles, key_tiles, stages, held = _tiling(target, pitch, rows)
    launch = functools.partial(
        kernels.attention_tiles,
        T=dtype,
        Steps=pitch // _TILE // width,
        Width=width,
        RowTiles=row_tiles,
        KeyTiles=key_tiles,
        Simds=simds,
        Stages=stages,
        Held=held,
        Ahead=target.tensor_cores,
    )
    return Variant(launch, 32 * simds, simds // width * row_tiles * _TILE, key_tiles * _TILE, 2)


def vector(target: Target, dtype: str | None, pitch: int) -> Variant:
    """`dtype` is that of caches with strides in units."""
    simds, slices = kernels.VECTOR_SIMDS, ceil_div(pitch, kernels.SLICE)
    in_flight = 32 if target.many_registers else 16  # registers of keys and values
    depth = max(in_flight // (slices * (8 if dtype in _NARROW else 16)), 1)
    rows = simds if slices == 1 else 2 if dtype in _NARROW else 1  # that the other registers hold
    kind = dtype.upper() if dtype else "ANY_FLOAT"
    launch = functools.partial(kernels.attention_vector, Type=kind, Depth=depth, Rows=rows)
    keys = simds * depth * max(kernels.SLICE // pitch, 1)
    # MLX gives an Apple GPU thousands of SIMD groups of its vector kernel.
    return Variant(launch, 32 * simds, rows, keys, 3 if target.kind == "cuda" else 16)

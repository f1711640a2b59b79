"""Which kernel a product takes on a GPU, and how its work is shared out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metalrt._plan.layout import ceil_div
from metalrt._plan.plan import Target
from metalrt.ops._linear import kernels
from metalrt.ops._linear.layout import Part

# Weights times groups of rows, for each core, that take as long as one more dispatch.
_DISPATCH_WORK = 40_000
# By a threadgroup's rows, about how many SIMD groups a core holds at once, as measured on Hopper.
# K is split until they are all in use. Any more would have to wait for a second wave.
_RESIDENT = {1: 28, 2: 16, 4: 12, 8: 24}
_RESIDENT_IF_MORE_ROWS = 12
_RESIDENT_IF_DENSE = 16  # such weights take more registers
_RESIDENT_IF_LEAN = _RESIDENT | {24: 20}
# The compiler gives groups of eight SIMD groups more registers.
_RESIDENT_IF_LARGEST = {1: 24, 8: 16, 24: 16}
_RESIDENT_IF_AHEAD = 16
_LONG = 256  # rows
_SIMDS = kernels.MOST_SIMDS


class Schedule(NamedTuple):
    rows: int  # of x, that a threadgroup takes; a band or more go to the matrix units
    span: int  # tiles that a SIMD group takes
    splits: int  # split-K: the SIMD groups that share a tile's steps along K
    threads: int
    early: bool = False  # gemv fetches the residual before the weights, which takes more registers
    ahead: bool = False  # and each step during the one before, which takes many more

    @property
    def bands(self) -> int:
        return self.rows // kernels.BAND


def suits_bands(target: Target, parts: Sequence[Part]) -> bool:
    """Bands are rounded to bfloat16, which would waste float32 weights."""
    return target.has_matrix and any(part.layout.codes != kernels.CODES_F32 for part in parts)


def _lean(target: Target, parts: Sequence[Part]) -> bool:
    """Whether the weights take so few registers that more shapes of gemm fit beside them."""
    return target.tensor_cores and all(part.layout.codes == kernels.CODES_4 for part in parts)


def _is_long(target: Target, rows: int, parts: Sequence[Part]) -> bool:
    """Whether a product takes a few long waves, so that the last one matters."""
    wide = sum(part.tiles for part in parts) >= 2 * target.cores
    return _lean(target, parts) and rows > (64 if wide else _LONG)


def _long_cost(rows: int, load: float, width: int, splits: int) -> float:
    """The relative time of lean weights in pairs of tiles, as fitted on an H100.

    A wave takes as long whether it is full or not. Unpacking costs as much as 24 rows, and the
    epilogue as much as 3 steps.
    """
    room, wave = (8, 8) if rows > 32 else (12, 11)
    waves = math.ceil(load / 2 * splits / room)
    return waves * wave * (rows + 24) * (ceil_div(width, kernels.STEP * splits) + 3)


def group_rows(target: Target, rows: int, parts: Sequence[Part], width: int, bands: bool) -> int:
    """The rows of x for which each weight is unpacked once."""
    tiles = sum(part.tiles for part in parts)
    if not bands and tiles * rows <= target.cores:  # a router's few tiles leave cores idle
        return 1
    few = 4 if rows > 2 and target.many_registers else min(rows, 2)
    work = tiles * kernels.TILE_ROWS * width * ceil_div(rows, few)
    small = rows <= 16 and work <= _DISPATCH_WORK * target.cores
    # Only tensor cores are so fast that two rows repay a whole band.
    if small or not bands or rows <= (1 if target.tensor_cores else 2):
        return few
    if _is_long(target, rows, parts):
        sizes = [96, 88, 80, 64, 32]
        sizes += [104] * (rows < 1024)  # which spills, and only few waves repay that
        sizes += [48] * (rows <= _LONG)
        loads = {n: ceil_div(rows, n) * tiles / target.cores for n in sizes}
        return min(loads, key=lambda n: min(_long_cost(n, loads[n], width, k) for k in (1, 2)))
    # Larger groups unpack less often, but must leave each core this many tiles to work on.
    needs = {64: 40 if _lean(target, parts) and rows > 64 else 2, 32: 1, 16: 1, 8: 0}
    most = next(n for n, need in needs.items() if tiles * ceil_div(rows, n) >= need * target.cores)
    # Equal groups leave the least padding, which costs as much as real rows.
    return kernels.BAND * ceil_div(rows, kernels.BAND * ceil_div(rows, most))


def expert_rows(pairs: int, experts: int) -> int:
    """As `group_rows`, where so many pairs of a row and an expert are sorted by expert."""
    mean = pairs / experts
    return 8 if mean <= 6 else 16 if mean < 24 else 32 if mean < 128 else 64


def fetches_ahead(target: Target, parts: Sequence[Part], simds: float) -> bool:
    """Whether a core with so many SIMD groups has the registers for that, and would else wait."""
    roomy = target.many_registers and not any(part.layout.dense for part in parts)
    return roomy and simds <= (_RESIDENT_IF_AHEAD if _lean(target, parts) else _SIMDS)


def schedule(
    target: Target, rows: int, groups: int, parts: Sequence[Part], width: int, gated: bool
) -> Schedule:
    """For so many groups, of `rows` rows each."""
    load = groups * sum(part.tiles for part in parts) / target.cores  # in tiles for each core
    lean, steps = _lean(target, parts), ceil_div(width, kernels.STEP)
    if rows > 32 and _is_long(target, rows * groups, parts):
        return Schedule(rows, 2, min(1, 2, key=lambda n: _long_cost(rows, load, width, n)), 128)
    if rows > 32:
        span = 2 if target.tensor_cores and load >= _RESIDENT_IF_MORE_ROWS else 1
    else:
        span = 2 if rows > 8 and lean and load >= {16: 4, 24: 20, 32: 2}[rows] else 1
    resident = _RESIDENT_IF_LEAN if lean and span == 1 else _RESIDENT
    room = resident.get(rows, _RESIDENT_IF_MORE_ROWS) * span ** (2 if rows > 32 else 1)
    if any(part.layout.dense for part in parts):
        room = min(room, _RESIDENT_IF_DENSE * span**2)
    # If one wave would be far from full and two splits just too many, short groups even them out.
    splits = 4 if lean and rows == 1 and steps >= 20 and room < 2 * load <= 1.7 * room else 1
    for more in (2, 3, 4, 5, 6, 8) if lean and rows < 32 else (2, 4, 5, 6, 8):
        size = more << gated
        most = room * (0.85 if size in (5, 6) else 1)  # which fill a core less well
        if lean and size == _SIMDS:
            most = _RESIDENT_IF_LARGEST.get(rows, most)
        shorter = ceil_div(steps, more) < ceil_div(steps, splits)
        splits = more if more * load <= most and size <= _SIMDS and shorter else splits
    size = splits << gated
    early = lean and not room < load <= 32  # which one wave holds only without those registers
    ahead = rows == 1 and steps > splits and fetches_ahead(target, parts, load * splits)
    return Schedule(rows, span, splits, 32 * (size if size > 2 else 4), early and rows == 1, ahead)

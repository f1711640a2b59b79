"""Which kernel a product takes on a GPU, and how its work is shared out."""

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
_SIMDS = kernels.MOST_SIMDS


class Schedule(NamedTuple):
    rows: int  # of x, that a threadgroup takes; a band or more go to the matrix units
    span: int  # tiles that a SIMD group takes
    splits: int  # split-K: the SIMD groups that share a tile's steps along K
    threads: int

    @property
    def bands(self) -> int:
        return self.rows // kernels.BAND


def suits_bands(target: Target, parts: Sequence[Part]) -> bool:
    """Bands are rounded to bfloat16, which would waste float32 weights."""
    return target.has_matrix and any(part.layout.codes != kernels.CODES_F32 for part in parts)


def _lean(target: Target, parts: Sequence[Part]) -> bool:
    """Whether the weights take so few registers that more shapes of gemm fit beside them."""
    return target.tensor_cores and all(part.layout.codes == kernels.CODES_4 for part in parts)


def group_rows(target: Target, rows: int, parts: Sequence[Part], width: int, bands: bool) -> int:
    """The rows of x for which each weight is unpacked once."""
    tiles = sum(part.tiles for part in parts)
    if (
        not bands and tiles * rows <= target.cores
    ):  # as with a router, whose few tiles leave cores idle
        return 1
    few = 4 if rows > 2 and target.many_registers else min(rows, 2)
    work = tiles * kernels.TILE_ROWS * width * ceil_div(rows, few)
    small = rows <= 16 and work <= _DISPATCH_WORK * target.cores
    # Only tensor cores are so fast that two rows repay a whole band.
    if small or not bands or rows <= (1 if target.tensor_cores else 2):
        return few
    # Larger groups unpack less often, but must leave each core this many tiles to work on.
    needs = {64: 2, 32: 1, 16: 1, 8: 0}
    if _lean(target, parts) and rows > 64:
        needs = ({96: 24} if rows >= 1024 else {}) | needs | {64: 40}
    most = next(n for n, need in needs.items() if tiles * ceil_div(rows, n) >= need * target.cores)
    # Equal groups leave the least padding, which costs as much as real rows.
    return kernels.BAND * ceil_div(rows, kernels.BAND * ceil_div(rows, most))


def expert_rows(pairs: int, experts: int) -> int:
    """As `group_rows`, where so many pairs of a row and an expert are sorted by expert."""
    mean = pairs / experts
    return 8 if mean <= 6 else 16 if mean < 24 else 32 if mean < 128 else 64


def schedule(
    target: Target, rows: int, groups: int, parts: Sequence[Part], width: int, gated: bool
) -> Schedule:
    """For so many groups, of `rows` rows each."""
    load = groups * sum(part.tiles for part in parts) / target.cores  # in tiles for each core
    if rows > 32:
        span = 2 if target.tensor_cores and load >= _RESIDENT_IF_MORE_ROWS else 1
    else:
        span = 2 if rows > 8 and _lean(target, parts) and load >= (2 if rows == 32 else 4) else 1
    room = _RESIDENT.get(rows, _RESIDENT_IF_MORE_ROWS) * span ** (2 if rows > 32 else 1)
    if any(part.layout.dense for part in parts):
        room = min(room, _RESIDENT_IF_DENSE * span**2)
    steps = ceil_div(width, kernels.STEP)
    # Two splits repay a second wave, if one would leave the first far from full.
    splits = 2 if rows <= 32 and steps > 1 and load <= 0.85 * room else 1
    for more in (2, 4, 5, 6, 8):
        fits = more * load <= room * (0.85 if more in (5, 6) else 1)  # which fill a core less well
        if fits and more << gated <= _SIMDS and ceil_div(steps, more) < ceil_div(steps, splits):
            splits = more
    return Schedule(rows, span, splits, 32 * max(4, splits << gated))

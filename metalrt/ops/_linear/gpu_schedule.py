"""Which kernel a product takes on a GPU, and how its work is shared out."""

from collections.abc import Sequence
from typing import NamedTuple

from metalrt._plan.layout import ceil_div
from metalrt._plan.plan import Target
from metalrt.ops._linear import kernels
from metalrt.ops._linear.layout import Part

# Weights times groups of rows, for each core, that take as long as one more dispatch.
_DISPATCH_WORK = 40_000
# By a threadgroup's rows, about how many SIMD groups a core holds at once, as measured on an H100.
# K is split until they are all in use. Any more would have to wait for a second wave.
_RESIDENT = {1: 28, 2: 16, 4: 12, 8: 24, 16: 16, 32: 16, 64: 12}
_RESIDENT_IF_DENSE = 16  # such weights take more registers


class Schedule(NamedTuple):
    rows: int  # of x, that a threadgroup takes; a band or more go to the matrix units
    span: int  # tiles that a SIMD group takes
    splits: int  # SIMD groups that share a tile's steps along K: a power of two
    threads: int

    @property
    def bands(self) -> int:
        return self.rows // kernels.BAND


def suits_bands(target: Target, parts: Sequence[Part]) -> bool:
    """Bands are rounded to bfloat16, which would waste float32 weights."""
    return target.has_matrix and any(part.layout.codes != kernels.CODES_F32 for part in parts)


def group_rows(target: Target, rows: int, tiles: int, width: int, bands: bool) -> int:
    """The rows of x for which each weight is unpacked once."""
    few = 4 if rows > 2 and target.many_registers else min(rows, 2)
    work = tiles * kernels.TILE_ROWS * width * ceil_div(rows, few)
    small = rows <= 16 and work <= _DISPATCH_WORK * target.cores
    # Only tensor cores are so fast that two rows repay a whole band.
    if small or not bands or rows <= (1 if target.tensor_cores else 2):
        return few
    step = 8 if rows <= 8 else 16
    while step < min(rows, 64) and tiles * ceil_div(rows, 2 * step) >= 2 * target.cores:
        step *= 2
    return step


def schedule(
    target: Target, rows: int, tiles: int, width: int, gated: bool, dense: bool
) -> Schedule:
    """For threadgroups of `rows` rows, with so many `tiles` over all of them."""
    resident = min(_RESIDENT[rows], _RESIDENT_IF_DENSE if dense else 32) * target.cores
    span = 2 if rows == 64 and target.tensor_cores and tiles >= resident else 1
    most = min(ceil_div(width, kernels.STEP), (4 if rows == 64 else 8) >> gated)
    splits = 1
    while splits < most and 2 * splits * tiles <= resident * span**2:
        splits *= 2
    return Schedule(rows, span, splits, 32 * max(4, splits << gated))

"""Which kernel a product takes on a GPU, and how its work is shared out."""

from collections.abc import Sequence
from typing import NamedTuple

from metalrt._plan.layout import ceil_div
from metalrt._plan.plan import Target
from metalrt.ops._linear import kernels
from metalrt.ops._linear.layout import Part

# Weights times groups of rows, for each core, that take as long as one more dispatch.
_DISPATCH_WORK = 40_000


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


def group_rows(target: Target, rows: int, weights: int, bands: bool) -> int:
    """The rows of x for which each weight is decoded once."""
    if rows == 1:
        return 1
    few = 4 if target.registers > 128 else 2
    small = rows <= 16 and weights * ceil_div(rows, few) <= _DISPATCH_WORK * target.cores
    if small or rows == 2 or not bands:
        return few
    return 8 if rows <= 8 else 16 if rows <= 32 else 64


def schedule(target: Target, rows: int, tiles: int, width: int, gated: bool) -> Schedule:
    """For threadgroups of `rows` rows, and so many `tiles` over all of them."""
    span = 2 if rows == 64 and target.tensor_cores else 1
    wanted = target.cores * (8 if rows == 64 else 32)  # SIMD groups that keep the GPU busy
    most = min(ceil_div(width, kernels.STEP), (8 if rows == 64 or rows == 4 else 16) >> gated)
    splits = 1
    while splits < most and (tiles << gated) * splits < wanted * span:
        splits *= 2
    return Schedule(rows, span, splits, 32 * max(8, splits << gated))

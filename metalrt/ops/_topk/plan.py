"""Plans top-k, for every op that selects."""

import math
from collections.abc import Callable
from typing import NamedTuple

from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._topk import kernels

MAX_K = 2048
MAX_MERGED_K = 32  # what `topk_merge` of shaders/topk/topk_merge.h takes, as k and as parts
MAX_LENGTH = 2**31 - 2**16  # leaves the kernels room to round a length up

_ONE_LOAD = 4 * kernels.TOPK_THREADS  # the scores that a threadgroup reads with one load per thread
_SWEEP = kernels.BATCH_ROUNDS * _ONE_LOAD


class Limits(NamedTuple):
    """How much of each row counts: the arguments of `visible_length` in shaders/topk/visible.h."""

    lengths: Layout | None = None  # [outer, rows], or broadcast along the axes that it lacks
    ratio: int = 0
    first_row: int = 0


_NO_LIMITS = Limits()
_Scratch = Callable[[tuple[int, ...], str], Layout]


def _whole_rows(scores: Layout, k: int, limits: Limits) -> kernels.TopkParams:
    outer, rows, length = scores.shape
    return kernels.TopkParams(
        scores=scores,
        lengths=limits.lengths,
        outer=outer,
        rows=rows,
        length=length,
        k=k,
        ratio=limits.ratio,
        first_row=limits.first_row,
        part_length=length,
        stage=kernels.TOPK_WHOLE,
    )


def _part_length(p: Planner, scores: Layout, k: int) -> int:
    """Cuts rows into enough parts to occupy every core, where that is worth a second dispatch."""
    outer, rows, length = scores.shape
    parts = max(1, p.target.cores // max(1, outer * rows))
    if k <= MAX_MERGED_K:
        shortest = max(2 * _ONE_LOAD, ceil_div(length, MAX_MERGED_K))
    else:
        shortest = max(_SWEEP, math.isqrt(length * k))  # both stages then read equally much
    return ceil_div(max(shortest, ceil_div(length, parts)), _ONE_LOAD) * _ONE_LOAD


def _select(p: Planner, params: kernels.TopkParams, parts: int, origins: Layout | None) -> None:
    buckets = 1 if params.k <= MAX_MERGED_K else 4 if params.k <= 1024 else 8
    grid = (params.rows, parts, params.outer)
    kernels.topk_select(p, params, grid, kernels.TOPK_THREADS, Buckets=buckets, origins=origins)


def partial_topk(
    p: Planner, scores: Layout, k: int, limits: Limits = _NO_LIMITS, scratch: _Scratch | None = None
) -> tuple[Layout, Layout]:
    """Lists the k best of each part of each row, in one dispatch of a GPU.

    `scores` is [outer, rows, N], with dense rows. Returns values and indices, [outer, rows, parts,
    k], sorted and padded with (NaN, -1). Up to k = MAX_MERGED_K, parts are at most that many.
    """
    outer, rows, length = scores.shape
    part_length = _part_length(p, scores, k)
    parts = ceil_div(length, part_length)
    scratch = scratch or p.scratch
    values = scratch((outer, rows, parts, k), "float32")
    indices = scratch(values.shape, "int32")
    params = _whole_rows(scores, k, limits)._replace(
        values=values, indices=indices, part_length=part_length, stage=kernels.TOPK_PARTS
    )
    _select(p, params, parts, None)
    return values, indices


def add_topk(
    p: Planner,
    scores: Layout,
    values: Layout | None,
    indices: Layout,
    limits: Limits = _NO_LIMITS,
    offset: int = 0,
    scratch: _Scratch | None = None,
) -> None:
    """Selects from `scores`, [outer, rows, N] with dense rows, into [outer, rows, k] results.

    `scratch` stands in for `p.scratch`, so that successive selections can share theirs.
    """
    outer, rows, length = scores.shape
    k = indices.shape[-1]
    params = _whole_rows(scores, k, limits)._replace(
        values=values and values.split(-1, 1, k), indices=indices.split(-1, 1, k), offset=offset
    )
    if p.target.is_cpu:
        return kernels.cpu_topk(p, params)
    if k <= MAX_MERGED_K and length <= kernels.SHORT_ROW:
        return kernels.topk_short(p, params, (rows, 1, outer), 32)
    part_length = _part_length(p, scores, k)
    if length <= max(part_length, 2 * _SWEEP if k <= MAX_MERGED_K else 4 * _SWEEP):
        return _select(p, params, 1, None)
    lists, origins = partial_topk(p, scores, k, limits, scratch)
    params = params._replace(scores=lists, part_length=part_length, stage=kernels.TOPK_LISTS)
    if k <= MAX_MERGED_K:
        kernels.topk_merge_lists(p, params, (rows, 1, outer), 32, origins=origins)
    else:
        _select(p, params, 1, origins)

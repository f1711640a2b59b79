"""Plans top-k on a GPU, for every op that selects."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor

MAX_K = 2048
MAX_MERGED_K = 32  # what `topk_merge` of shaders/topk/topk_merge.h takes, as k and as parts
MAX_LENGTH = 2**31 - 2**16  # leaves the kernels room to round a length up

_WHOLE, _PARTS, _LISTS = range(3)  # enum TopkStage
_THREADS = 512
_ROUND = 4 * _THREADS  # the scores that a threadgroup reads with one load per thread
_BATCH = 8 * _ROUND
_SHORT_ROW = 512


class Limits(NamedTuple):
    """How much of each row counts: the arguments of `visible_length` in shaders/topk/visible.h."""

    lengths: Tensor | None = None  # [outer, rows], or broadcast along the axes that it lacks
    ratio: int = 0
    first_row: int = 0


_NO_LIMITS = Limits()
_Scratch = Callable[[tuple[int, ...], str], Tensor]


def topk_fields(
    scores: Tensor, values: Tensor | None, indices: Tensor, limits: Limits, offset: int = 0
) -> dict[str, Any]:
    """TopkParams and the kernels' pointers, for selecting from whole rows."""
    outer, rows, length = scores.shape
    k = indices.shape[-1]
    return {
        **limits._asdict(),
        "scores": scores,
        "origins": None,
        "values": values and values.split(-1, 1, k),
        "indices": indices.split(-1, 1, k),
        "outer": outer,
        "rows": rows,
        "length": length,
        "k": k,
        "offset": offset,
        "part_length": length,
        "stage": _WHOLE,
    }


def _part_length(planner: Planner, scores: Tensor, k: int) -> int:
    """Cuts rows into enough parts to occupy every core, where that is worth a second dispatch."""
    outer, rows, length = scores.shape
    parts = max(1, planner.target.cores // max(1, outer * rows))
    if k <= MAX_MERGED_K:
        shortest = max(2 * _ROUND, ceil_div(length, MAX_MERGED_K))
    else:
        shortest = max(_BATCH, math.isqrt(length * k))  # both stages then read equally much
    return ceil_div(max(shortest, ceil_div(length, parts)), _ROUND) * _ROUND


def _select(planner: Planner, fields: dict[str, Any], parts: int) -> None:
    k = fields["k"]
    buckets = 1 if k <= MAX_MERGED_K else 4 if k <= 1024 else 8
    grid = (fields["rows"], parts, fields["outer"])
    planner.dispatch("topk_select", fields, grid, _THREADS, Buckets=buckets)


def partial_topk(
    planner: Planner,
    scores: Tensor,
    k: int,
    limits: Limits = _NO_LIMITS,
    scratch: _Scratch | None = None,
) -> tuple[Tensor, Tensor]:
    """Lists the k best of each part of each row, in one dispatch.

    `scores` is [outer, rows, N], with dense rows. Returns values and indices, [outer, rows, parts,
    k], sorted and padded with (NaN, -1). Up to k = MAX_MERGED_K, parts are at most that many.
    """
    outer, rows, length = scores.shape
    part_length = _part_length(planner, scores, k)
    parts = ceil_div(length, part_length)
    scratch = scratch or planner.scratch
    values = scratch((outer, rows, parts, k), "float32")
    indices = scratch(values.shape, "int32")
    fields = topk_fields(scores, values, indices, limits)
    fields.update(values=values, indices=indices, part_length=part_length, stage=_PARTS)
    _select(planner, fields, parts)
    return values, indices


def add_topk(
    planner: Planner,
    scores: Tensor,
    values: Tensor | None,
    indices: Tensor,
    limits: Limits = _NO_LIMITS,
    offset: int = 0,
    scratch: _Scratch | None = None,
) -> None:
    """Selects from `scores`, [outer, rows, N] with dense rows, into [outer, rows, k] results.

    `scratch` stands in for `planner.scratch`, so that successive selections can share theirs.
    """
    outer, rows, length = scores.shape
    k = indices.shape[-1]
    fields = topk_fields(scores, values, indices, limits, offset)
    if k <= MAX_MERGED_K and length <= _SHORT_ROW:
        planner.dispatch("topk_short", fields, (rows, 1, outer), 32)
        return
    part_length = _part_length(planner, scores, k)
    if length <= max(part_length, 2 * _BATCH if k <= MAX_MERGED_K else 4 * _BATCH):
        _select(planner, fields, 1)
        return
    lists, origins = partial_topk(planner, scores, k, limits, scratch)
    fields.update(scores=lists, origins=origins, part_length=part_length, stage=_LISTS)
    if k <= MAX_MERGED_K:
        planner.dispatch("topk_merge_lists", fields, (rows, 1, outer), 32)
    else:
        _select(planner, fields, 1)

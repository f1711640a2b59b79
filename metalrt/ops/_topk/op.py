"""Exact top-k over the last axis."""

import math

from metalrt._op import op
from metalrt._plan.checks import per_item, refuse, within
from metalrt._plan.declaration import Floats, SmallInts
from metalrt._plan.dispatches import MAX_GROUPS
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A, Ints
from metalrt.ops._topk.plan import MAX_K, MAX_LENGTH, Limits, add_topk


def _as_rows(p: Planner, array: Layout, axes: int, outer: int, rows: int) -> Layout:
    """The array with its first `axes` axes as [outer, rows], staged if they cannot be."""
    if axes == 2 and array.shape[:2] == (outer, rows):
        return array
    merged = array.merged(axes)
    if merged is None:
        return _as_rows(p, p.staged(array), axes, outer, rows)
    return merged.split(0, outer, rows)


@op("topk", results=("values", "indices"), frameworks=True)
def _topk(p: Planner, scores: Floats, lengths: SmallInts | None, *, k: int, sorted: bool) -> None:
    if not scores.shape:
        refuse(scores, "have shape [..., N]", [])
    *leading, length = scores.shape
    if length > MAX_LENGTH:
        refuse(scores, f"have rows of at most {MAX_LENGTH}", length)
    shape = (*leading, within("k", k, 0, MAX_K))
    if lengths is not None and lengths.shape != tuple(leading):
        per_item(lengths, math.prod(leading))
    p.bound(lengths, 0, length)
    results = p.results((shape, "float32"), (shape, "int32"))

    scores, axes = p.dense_rows(scores), len(leading)
    # Two leading axes, as in logits[:, 1:], need not merge.
    outer = leading[0] if axes == 2 and leading[0] <= MAX_GROUPS[2] else 1
    rows = math.prod(leading) // outer
    if lengths is not None and lengths.ndim:
        lengths = _as_rows(p, lengths, lengths.ndim, outer, rows)
    scores, values, indices = (_as_rows(p, x, axes, outer, rows) for x in (scores, *results))
    add_topk(p, scores, values, indices, Limits(lengths))


def topk(
    scores: A,
    k: int,
    *,
    lengths: Ints | None = None,
    sorted: bool = True,
    out: tuple[A, A] | None = None,
) -> tuple[A, A]:
    """Returns (values, indices) of the k largest scores along the last axis, for k up to 2048.

    The order is descending, and ties go to the lower index; -0 equals +0. NaN is never chosen,
    while -inf is an ordinary value. `lengths`, a number or one per row, limits each row to its
    first scores. A row with fewer than k to choose from is padded with (-inf, -1). `values` is
    float32 and `indices` int32. `sorted=False` gives the same set, and promises no order.
    """
    return _topk.run((scores, lengths), (k, sorted), out)

"""Exact top-k over the last axis."""

import math
from typing import Any

from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import INT32, Argument, Op, Result, Role
from metalrt._plan.planner import Planner
from metalrt._plan.tensor import Tensor
from metalrt.ops._topk.plan import MAX_K, MAX_LENGTH, Limits, add_topk, topk_fields

_MAX_OUTER = 65535  # a grid's z axis


def _as_rows(planner: Planner, tensor: Tensor, axes: int, outer: int, rows: int) -> Tensor:
    """The tensor with its first `axes` axes as [outer, rows], staged if they cannot be."""
    if axes == 2 and tensor.shape[:2] == (outer, rows):
        return tensor
    merged = tensor.merged(axes)
    if merged is None:
        return _as_rows(planner, planner.staged(tensor), axes, outer, rows)
    return merged.split(0, outer, rows)


class _Topk(Op):
    name = "topk"
    arguments = (Argument("scores"), Argument("lengths", INT32, Role.SMALL, optional=True))
    options = ("k", "sorted")
    results = ("values", "indices")
    cpu_kernel = "topk"
    params = "TopkParams"

    def check(self, call: Call) -> tuple[Result, Result]:
        if not call.scores.shape:
            call.refuse("scores", "have shape [..., N]", [])
        *leading, length = call.scores.shape
        if length > MAX_LENGTH:
            call.refuse("scores", f"have rows of at most {MAX_LENGTH}", length)
        shape = (*leading, call.integer("k", 0, MAX_K))
        call.flag("sorted")
        if call.lengths is not None and call.lengths.shape != tuple(leading):
            call.per_item("lengths", math.prod(leading))
        call.bound("lengths", 0, length)
        return Result(shape, "float32"), Result(shape, "int32")

    def bind(self, planner: Planner, call: Call) -> None:
        scores, lengths = planner.dense_rows(call.scores), call.lengths
        axes = scores.ndim - 1
        # Two leading axes, as in logits[:, 1:], need not merge.
        outer = scores.shape[0] if axes == 2 and scores.shape[0] <= _MAX_OUTER else 1
        rows = math.prod(scores.shape[:-1]) // outer
        if lengths is not None and lengths.ndim:
            lengths = _as_rows(planner, lengths, lengths.ndim, outer, rows)
        call.selection = (
            *(_as_rows(planner, t, axes, outer, rows) for t in (scores, call.values, call.indices)),
            Limits(lengths),
        )
        vars(call).update(topk_fields(*call.selection))

    def plan(self, planner: Planner, call: Call) -> None:
        add_topk(planner, *call.selection)


_topk = Launcher(_Topk()).run


def topk(
    scores: Any, k: int, *, lengths: Any = None, sorted: bool = True, out: Any = None
) -> tuple[Any, Any]:
    """Returns (values, indices) of the k largest scores along the last axis, for k up to 2048.

    The order is descending, and ties go to the lower index; -0 equals +0. NaN is never chosen,
    while -inf is an ordinary value. `lengths`, a number or one per row, limits each row to its
    first scores. A row with fewer than k to choose from is padded with (-inf, -1). `values` is
    float32 and `indices` int32. `sorted=False` gives the same set, and promises no order.
    """
    return _topk((scores, lengths), (k, sorted), out)

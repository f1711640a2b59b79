"""Shares a round's rows among its lanes, by what each draft is expected to gain for its cost."""

from collections.abc import Sequence

from metalrt._op import op
from metalrt._plan.checks import per_item, refuse
from metalrt._plan.declaration import Floats, SmallFloats, SmallInts
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints, Numbers
from metalrt.ops._sampling.settings import FLOAT32_MAX, MAX_LANES, check_count
from metalrt.ops._speculation import kernels

_SMALLEST_COST = 1.2e-38  # GPUs flush anything less to zero
_SLOTS = (1, 2, kernels.MAX_DRAFTS // kernels.THREADS)  # the drafts that a thread may hold


@op("verify_rows", results=("rows",), frameworks=True)
def _verify_rows(
    p: Planner,
    confidence: Floats,
    cost: SmallFloats,
    intercept: SmallFloats | None,
    maximum: SmallInts | None,
    *,
    slope: float,
    every_row: bool,
    lookahead: bool,
) -> None:
    lanes, drafts = p.match(confidence, "L", "P")
    check_count(confidence, "lanes", lanes, 0, MAX_LANES)
    check_count(confidence, "drafts a lane", drafts, 0, kernels.MAX_ROWS - 1)
    check_count(confidence, "drafts in all", lanes * drafts, 0, kernels.MAX_DRAFTS)
    entries = lanes * (drafts + 1) + 1
    if cost.shape != (entries,):
        refuse(cost, f"have shape [L * R + 1] = [{entries}]", list(cost.shape))
    p.bound(cost, _SMALLEST_COST, FLOAT32_MAX, "be positive and finite from entry L on")
    per_item(intercept, drafts)
    p.bound(intercept, -FLOAT32_MAX, FLOAT32_MAX, "be finite")
    per_item(maximum, lanes)
    p.bound(maximum, 1, drafts + 1)
    (rows,) = p.results(((lanes,), "int32"))

    params = kernels.VerifyRowsParams(
        confidence, cost, intercept, maximum, rows, lanes, drafts, slope, every_row, lookahead
    )
    if p.target.is_cpu:
        kernels.cpu_verify_rows(p, params)
    else:
        slots = next(n for n in _SLOTS if n * kernels.THREADS >= confidence.size)
        kernels.verify_rows(p, params, 1, kernels.THREADS, Slots=slots)


def _without_unused(cost: Sequence[Numbers], confidence: Array) -> list[Numbers]:
    """Replaces a list's entries below L, so that they may hold anything."""
    lanes = next(iter(getattr(confidence, "shape", ())), 0)
    return [1.0 if i < lanes or not lanes else entry for i, entry in enumerate(cost)]


def verify_rows(
    confidence: A,
    cost: Numbers,
    *,
    slope: float = 1.0,
    intercept: Numbers | None = None,
    maximum: Ints | None = None,
    every_row: bool = False,
    lookahead: bool = False,
    out: A | None = None,
) -> A:
    """Returns [L] int32: how many rows of each lane, anchor included, the target should check.

    `confidence` is a Draft's, [L, P], with R = P + 1. `cost[r]` is the time of a round of r rows
    in all, for r up to L * R. Draft p is taken to be accepted with probability
    sigmoid(slope * logit(confidence[p]) + intercept[p]). Drafts are added, likeliest to be reached
    and accepted first, while each raises the expected tokens per unit of cost. A lane gets at most
    `maximum` rows, and `every_row=True` gives it just that many.

    `lookahead=True` looks past a step that loses, and takes the best count of all. That lets a
    drawn token decide whether it is itself verified, which biases sampling: use it only when every
    lane is greedy.
    """
    if isinstance(cost, (list, tuple)):
        cost = _without_unused(cost, confidence)
    return _verify_rows.run(
        (confidence, cost, intercept, maximum), (slope, every_row, lookahead), out
    )

"""Shares a round's rows among its lanes, by what each draft is expected to gain for its cost."""

from typing import Any

from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import INT32, Argument, Op, Result, Role
from metalrt._plan.planner import Planner
from metalrt.ops._speculation.round import FLOAT32_MAX, MAX_LANES, MAX_ROWS, check_count

MAX_DRAFTS = 4096  # MAX_DRAFTS in shaders/speculation/params.h
_SMALLEST_COST = 1.2e-38  # GPUs flush anything less to zero
_THREADS = 512  # THREADS in shaders/speculation/verify_rows.metal
_SLOTS = (1, 2, MAX_DRAFTS // _THREADS)  # the drafts that a thread may hold


class _VerifyRows(Op):
    name = "verify_rows"
    arguments = (
        Argument("confidence"),
        Argument("cost", role=Role.SMALL),
        Argument("intercept", role=Role.SMALL, optional=True),
        Argument("maximum", INT32, Role.SMALL, optional=True),
    )
    options = ("slope", "every_row", "lookahead")
    results = ("rows",)
    cpu_kernel = "verify_rows"
    params = "VerifyRowsParams"

    def check(self, call: Call) -> tuple[Result]:
        lanes, drafts = call.match("confidence", "L", "P")
        check_count(call, "confidence", "lanes", lanes, 0, MAX_LANES)
        check_count(call, "confidence", "drafts a lane", drafts, 0, MAX_ROWS - 1)
        check_count(call, "confidence", "drafts in all", lanes * drafts, 0, MAX_DRAFTS)
        entries = lanes * (drafts + 1) + 1
        if call.cost.shape != (entries,):
            call.refuse("cost", f"have shape [L * R + 1] = [{entries}]", list(call.cost.shape))
        call.bound("cost", _SMALLEST_COST, FLOAT32_MAX, "be positive and finite from entry L on")
        call.per_item("intercept", drafts)
        call.bound("intercept", -FLOAT32_MAX, FLOAT32_MAX, "be finite")
        call.per_item("maximum", lanes)
        call.bound("maximum", 1, drafts + 1)
        call.slope = call.number("slope")
        call.flag("every_row")
        call.flag("lookahead")
        return (Result((lanes,), "int32"),)

    def bind(self, planner: Planner, call: Call) -> None:
        call.lanes, call.drafts = call.confidence.shape

    def plan(self, planner: Planner, call: Call) -> None:
        slots = next(n for n in _SLOTS if n * _THREADS >= call.confidence.size)
        planner.dispatch("verify_rows", call.fields(), 1, _THREADS, Slots=slots)


_verify_rows = Launcher(_VerifyRows()).run


def _without_unused(cost: Any, confidence: Any) -> Any:
    """Replaces a list's entries below L, so that they may hold anything."""
    lanes = next(iter(getattr(confidence, "shape", ())), 0)
    return [1.0] * min(lanes, len(cost)) + list(cost[lanes:]) if lanes else [1.0] * len(cost)


def verify_rows(
    confidence: Any,
    cost: Any,
    *,
    slope: float = 1.0,
    intercept: Any = None,
    maximum: Any = None,
    every_row: bool = False,
    lookahead: bool = False,
    out: Any = None,
) -> Any:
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
    return _verify_rows((confidence, cost, intercept, maximum), (slope, every_row, lookahead), out)

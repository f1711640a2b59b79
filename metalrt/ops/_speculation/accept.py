"""Checks a draft against the target's logits, and draws the token that ends the round."""

from collections.abc import Iterator
from typing import Any

from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import INT32, Argument, Op, Result, Role
from metalrt._plan.planner import Planner, ceil_div
from metalrt.ops._speculation.round import (
    MAX_CANDIDATES,
    SAMPLING,
    Draft,
    Verdict,
    check_count,
    check_logits,
    check_sampling,
    require_greedy,
)

_SEGMENT = 1024  # SEGMENT in shaders/speculation/params.h
_SCAN_THREADS = 128
_SCAN_GROUPS_PER_CORE = 32
_WAVE_ROWS = 16  # WAVE_ROWS in shaders/speculation/accept_draw.h
# Reading this much takes a few times as long as the two dispatches that another wave adds.
_WAVE_BYTES = 24 << 20


def _waves(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Runs of rows, as (first, count). A lane that ends in one run reads nothing of the next."""
    least = ceil_div(_WAVE_BYTES, max(row_bytes, 1))
    first = 0
    while first < rows:
        count = max(least, first + 1)
        count = min(_WAVE_ROWS, count if rows - first - count >= least else rows - first)
        yield first, count
        first += count


class _Accept(Op):
    name = "accept"
    arguments = (
        Argument("target_logits"),
        Argument("draft.tokens", INT32, Role.SMALL),
        Argument("draft.candidates", INT32, Role.SMALL),
        Argument("draft.probabilities", role=Role.SMALL),
        *SAMPLING,
        Argument("rows", INT32, Role.SMALL, optional=True),
    )
    results = ("keep", "tokens", "anchors")
    cpu_kernel = "accept"
    params = "AcceptParams"

    def check(self, call: Call) -> tuple[Result, ...]:
        lanes, rows, _ = check_logits(call, "target_logits")
        call.match("draft.tokens", "L", rows - 1)
        *_, width = call.match("draft.candidates", "L", rows - 1, "C")
        call.match("draft.probabilities", "L", rows - 1, "C")
        check_count(call, "draft.candidates", "candidates a position", width, 1, MAX_CANDIDATES)
        check_sampling(call, lanes, rows)
        call.per_item("rows", lanes)
        call.bound("rows", 1, rows)
        return Result((lanes,), "int32"), Result((lanes, rows), "int32"), Result((lanes,), "int32")

    def bind(self, planner: Planner, call: Call) -> None:
        call.logits = call.target_logits = planner.dense_rows(call.target_logits)
        call.drafted = getattr(call, "draft.tokens")
        call.candidates = getattr(call, "draft.candidates")
        call.probabilities = getattr(call, "draft.probabilities")
        call.lanes, call.drafts, call.width = call.candidates.shape
        call.vocabulary = call.logits.shape[-1]
        call.segments = ceil_div(call.vocabulary, _SEGMENT)
        call.first_row, call.wave_rows, call.scan_stride = 0, call.drafts + 1, 0

    def plan(self, planner: Planner, call: Call) -> None:
        lanes, rows, dtype = call.lanes, call.drafts + 1, call.logits.dtype
        per_group = _SCAN_THREADS // 32
        progress = None
        for first, count in _waves(rows, lanes * call.vocabulary * call.logits.itemsize):
            # With many lanes each SIMD group takes several segments, so ended lanes leave sooner.
            most = ceil_div(_SCAN_GROUPS_PER_CORE * planner.target.cores, lanes * count)
            turns = ceil_div(call.segments, per_group * most)
            groups = ceil_div(call.segments, per_group * max(turns, 1))
            fields = call.fields(
                first_row=first,
                wave_rows=count,
                scan_stride=groups * per_group,
                summaries=planner.scratch((lanes, count, call.segments, 4), "uint32"),
                progress=progress,
                progress_out=None,
            )
            if first + count < rows:
                progress = planner.scratch((lanes, 2), "int32")
                fields.update(progress_out=progress, keep=None, tokens=None, anchors=None)
            planner.dispatch("accept_scan", fields, (groups, count, lanes), _SCAN_THREADS, T=dtype)
            planner.dispatch("accept_settle", fields, lanes, 32 * _WAVE_ROWS)


_accept = Launcher(_Accept()).run


def accept(
    target_logits: Any,
    draft: Draft,
    *,
    temperature: Any = None,
    uniforms: Any = None,
    rows: Any = None,
    out: Any = None,
) -> Verdict:
    """Keeps the drafts that the target agrees with, and adds one token of the target's own.

    `target_logits` is [L, R, vocabulary], and row p predicts draft p. Only a lane's first
    `rows` - 1 drafts are tried, and none from a -1 on. `temperature` is a number or [L]; None or 0
    is greedy. Sampling needs `uniforms`, [L, R] in [0, 1), and emits tokens that are distributed
    exactly as the target's. A row whose best logit is not finite emits -1.
    """
    if not isinstance(draft, Draft):
        raise TypeError(f"accept: draft must be a Draft, got {type(draft).__name__}")
    if uniforms is None and temperature is not None:
        require_greedy("accept", temperature)
    arguments = (
        target_logits,
        draft.tokens,
        draft.candidates,
        draft.probabilities,
        temperature,
        uniforms,
        rows,
    )
    if isinstance(out, Verdict):
        _accept(arguments, (), (out.keep, out.tokens, out.anchors))
        return out
    return Verdict(*_accept(arguments, (), out))

"""Checks a draft against the target's logits, and draws the token that ends the round."""

from collections.abc import Iterator
from typing import Annotated

from metalrt._op import op
from metalrt._plan.checks import per_item
from metalrt._plan.declaration import Floats, SmallFloats, SmallInts
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Ints, Numbers
from metalrt.ops._speculation import kernels
from metalrt.ops._speculation.round import (
    Draft,
    Verdict,
    check_count,
    check_logits,
    check_sampling,
    require_greedy,
)

_SCAN_THREADS = 128
_SCAN_GROUPS_PER_CORE = 32
# Reading this much takes a few times as long as the two dispatches that another wave adds.
_WAVE_BYTES = 24 << 20


def _waves(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Runs of rows, as (first, count). A lane that ends in one run reads nothing of the next."""
    least = ceil_div(_WAVE_BYTES, max(row_bytes, 1))
    first = 0
    while first < rows:
        count = max(least, first + 1)
        count = min(kernels.WAVE_ROWS, count if rows - first - count >= least else rows - first)
        yield first, count
        first += count


def _add_waves(p: Planner, whole: kernels.AcceptParams, logits: Layout) -> None:
    lanes, rows, vocabulary = logits.shape
    per_group = _SCAN_THREADS // 32
    progress = None
    for first, count in _waves(rows, lanes * vocabulary * logits.itemsize):
        # With many lanes each SIMD group takes several segments, so ended lanes leave sooner.
        most = ceil_div(_SCAN_GROUPS_PER_CORE * p.target.cores, lanes * count)
        turns = ceil_div(whole.segments, per_group * most)
        groups = ceil_div(whole.segments, per_group * max(turns, 1))
        wave = whole._replace(first_row=first, wave_rows=count, scan_stride=groups * per_group)
        summaries = p.scratch((lanes, count, whole.segments, 4), "uint32")
        before, progress = progress, None
        if first + count < rows:
            progress = p.scratch((lanes, 2), "int32")
            wave = wave._replace(keep=None, tokens=None, anchors=None)
        grid, dtype = (groups, count, lanes), logits.dtype
        kernels.accept_scan(
            p, wave, grid, _SCAN_THREADS, T=dtype, progress=before, summaries=summaries
        )
        threads = 32 * kernels.WAVE_ROWS
        kernels.accept_settle(
            p, wave, lanes, threads, summaries=summaries, progress=before, progress_out=progress
        )


@op("accept", results=("keep", "tokens", "anchors"), frameworks=True)
def _accept(
    p: Planner,
    target_logits: Floats,
    drafted: Annotated[SmallInts, "draft.tokens"],
    candidates: Annotated[SmallInts, "draft.candidates"],
    probabilities: Annotated[SmallFloats, "draft.probabilities"],
    temperature: SmallFloats | None,
    uniforms: SmallFloats | None,
    rows: SmallInts | None,
) -> None:
    lanes, length, vocabulary = check_logits(p, target_logits)
    p.match(drafted, "L", length - 1)
    *_, width = p.match(candidates, "L", length - 1, "C")
    p.match(probabilities, "L", length - 1, "C")
    check_count(candidates, "candidates a position", width, 1, kernels.MAX_CANDIDATES)
    check_sampling(p, temperature, uniforms, lanes, length)
    per_item(rows, lanes)
    p.bound(rows, 1, length)
    each = (lanes,), "int32"
    keep, tokens, anchors = p.results(each, ((lanes, length), "int32"), each)

    logits = p.dense_rows(target_logits)
    params = kernels.AcceptParams(
        logits=logits,
        drafted=drafted,
        candidates=candidates,
        probabilities=probabilities,
        temperature=temperature,
        uniforms=uniforms,
        rows=rows,
        keep=keep,
        tokens=tokens,
        anchors=anchors,
        lanes=lanes,
        drafts=length - 1,
        width=width,
        vocabulary=vocabulary,
        segments=ceil_div(vocabulary, kernels.SEGMENT),
        wave_rows=length,
    )
    if p.target.is_cpu:
        kernels.cpu_accept(p, params)
    else:
        _add_waves(p, params, logits)


def accept(
    target_logits: A,
    draft: Draft[A],
    *,
    temperature: Numbers | None = None,
    uniforms: Numbers | None = None,
    rows: Ints | None = None,
    out: Verdict[A] | tuple[A, A, A] | None = None,
) -> Verdict[A]:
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
        _accept.run(arguments, (), (out.keep, out.tokens, out.anchors))
        return out
    return Verdict(*_accept.run(arguments, (), out))

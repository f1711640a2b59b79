"""Checks a draft against the target's logits, and draws the token that ends the round."""

from collections.abc import Iterator
from typing import Annotated

from metalrt._op import op
from metalrt._plan.checks import per_item
from metalrt._plan.declaration import Floats, SmallFloats, SmallInts
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints, Numbers
from metalrt.ops._sampling.settings import (
    SCAN_THREADS,
    Shaping,
    check_count,
    check_sampling,
    require_greedy,
    scratch_for,
)
from metalrt.ops._speculation import kernels
from metalrt.ops._speculation.drafts import Draft, Verdict, check_logits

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


def _add_wave(
    p: Planner, wave: kernels.AcceptParams, dtype: str, before: Layout | None, after: Layout | None
) -> None:
    """`before` and `after` hold the lanes that have ended, if there is such a wave."""
    lanes, segments, count = wave.sampling.lanes, wave.sampling.segments, wave.wave_rows
    per_group = SCAN_THREADS // 32
    # With many lanes each SIMD group takes several segments, so ended lanes leave sooner.
    most = ceil_div(_SCAN_GROUPS_PER_CORE * p.target.cores, lanes * count)
    groups = ceil_div(segments, per_group * max(ceil_div(segments, per_group * most), 1))
    summaries, copies, kept = scratch_for(p, wave.sampling, lanes * count)
    cuts = kept and p.scratch((lanes, count, 2), "uint32")
    wave = wave._replace(scan_stride=groups * per_group, has_cuts=bool(cuts))
    shared, threads = {"progress": before, "copies": copies}, 32 * kernels.WAVE_ROWS

    grid = (groups, count, lanes)
    kernels.accept_scan(p, wave, grid, SCAN_THREADS, T=dtype, summaries=summaries, **shared)
    if kept:
        kernels.accept_filter(
            p, wave, (count, lanes), threads, summaries=summaries, kept=kept, cuts=cuts, **shared
        )
        summaries = kept
    kernels.accept_settle(
        p, wave, lanes, threads, summaries=summaries, cuts=cuts, progress_out=after, **shared
    )


def _add_waves(p: Planner, whole: kernels.AcceptParams, logits: Layout) -> None:
    lanes, rows, vocabulary = logits.shape
    unfinished = whole._replace(
        sampling=whole.sampling._replace(tokens=None), keep=None, anchors=None
    )
    before = None
    for first, count in _waves(rows, lanes * vocabulary * logits.itemsize):
        after = p.scratch((lanes, 2), "int32") if first + count < rows else None
        wave = (unfinished if after else whole)._replace(first_row=first, wave_rows=count)
        _add_wave(p, wave, logits.dtype, before, after)
        before = after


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
    shaping: Shaping,
) -> None:
    lanes, length, _ = check_logits(p, target_logits)
    p.match(drafted, "L", length - 1)
    *_, width = p.match(candidates, "L", length - 1, "C")
    p.match(probabilities, "L", length - 1, "C")
    check_count(candidates, "candidates a position", width, 1, kernels.MAX_CANDIDATES)
    p.match(uniforms, "L", length)
    check_sampling(p, temperature, uniforms, lanes)
    shaping.check(p, target_logits)
    per_item(rows, lanes)
    p.bound(rows, 1, length)
    each = (lanes,), "int32"
    keep, tokens, anchors = p.results(each, ((lanes, length), "int32"), each)

    logits = p.dense_rows(target_logits)
    params = kernels.AcceptParams(
        sampling=shaping.params(logits, temperature, uniforms, tokens),
        drafted=drafted,
        candidates=candidates,
        probabilities=probabilities,
        rows=rows,
        keep=keep,
        anchors=anchors,
        drafts=length - 1,
        width=width,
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
    top_k: Ints | None = None,
    top_p: Numbers | None = None,
    min_p: Numbers | None = None,
    counts: Array | None = None,
    presence_penalty: Numbers | None = None,
    repetition_penalty: Numbers | None = None,
    out: Verdict[A] | tuple[A, A, A] | None = None,
) -> Verdict[A]:
    """Keeps the drafts that the target agrees with, and adds one token of the target's own.

    `target_logits` is [L, R, vocabulary], and row p predicts draft p. Only a lane's first
    `rows` - 1 drafts are tried, and none from a -1 on. `temperature` is a number or [L]; None or 0
    is greedy. Sampling needs `uniforms`, [L, R] in [0, 1), and emits tokens that are distributed
    exactly as the target's. A row whose best logit is not finite emits -1.

    The filters and the penalties are those of `sample`, and shape the target's distribution. A
    row's penalties apply to the drafts before it too.
    """
    if not isinstance(draft, Draft):
        raise TypeError(f"accept: draft must be a Draft, got {type(draft).__name__}")
    if uniforms is None and temperature is not None:
        require_greedy("accept", temperature)
    drafted = (draft.tokens, draft.candidates, draft.probabilities)
    shaping = (top_k, top_p, min_p, counts, presence_penalty, repetition_penalty)
    arguments = (target_logits, *drafted, temperature, uniforms, rows, *shaping)
    if isinstance(out, Verdict):
        _accept.run(arguments, (), (out.keep, out.tokens, out.anchors))
        return out
    return Verdict(*_accept.run(arguments, (), out))

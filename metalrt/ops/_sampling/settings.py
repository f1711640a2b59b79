"""The arguments that the ops on logits share."""

from typing import Annotated, NamedTuple

import numpy as np

from metalrt._plan.checks import per_item, refuse
from metalrt._plan.declaration import SmallFloats, SmallInts, Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._sampling import kernels

MAX_LANES = 4096
MAX_VOCABULARY = 2**30
FLOAT32_MAX = 3.4028234663852886e38
SCAN_THREADS = 128

Int32s = Annotated[Layout, Takes(("int32",))]


def check_count(array: Layout, what: str, count: int, low: int, high: int) -> None:
    if not low <= count <= high:
        refuse(array, f"have {low} to {high} {what}", count)


def check_rows(logits: Layout) -> tuple[int, int, int]:
    """Checks logits that may lack the axis R, and returns (L, R, vocabulary)."""
    if logits.ndim not in (2, 3):
        refuse(logits, "have shape [L, vocabulary] or [L, R, vocabulary]", list(logits.shape))
    lanes, rows, vocabulary = with_rows(logits, logits.ndim == 2).shape
    check_count(logits, "lanes", lanes, 0, MAX_LANES)
    check_count(logits, "rows a lane", rows, 0, MAX_LANES)
    check_count(logits, "tokens in its vocabulary", vocabulary, 1, MAX_VOCABULARY)
    return lanes, rows, vocabulary


def with_rows(array: Layout, missing: bool) -> Layout:
    """[L, ...] as [L, 1, ...], if the axis R is missing."""
    return array.split(0, array.shape[0], 1) if missing else array


def check_sampling(
    p: Planner, temperature: Layout | None, uniforms: Layout | None, lanes: int
) -> None:
    per_item(temperature, lanes)
    p.bound(uniforms, 0.0, 1 - 2**-53, "be in [0, 1)")
    if uniforms is None:
        p.bound(temperature, 0.0, 0.0, "be 0 unless uniforms are given")
    else:
        p.bound(temperature, 0.0, FLOAT32_MAX, "be finite and not negative")


def check_penalties(
    p: Planner, lanes: int, repetition: Layout | None, *subtracted: Layout | None
) -> None:
    per_item(repetition, lanes)
    p.bound(repetition, 2**-126, FLOAT32_MAX, "be positive and finite")
    for penalty in subtracted:
        per_item(penalty, lanes)
        p.bound(penalty, -FLOAT32_MAX, FLOAT32_MAX, "be finite")


def require_greedy(op: str, temperature: object) -> None:
    """For a call without uniforms: refuses an array that could ask for sampling.

    The plan's bounds see numbers and lists, but never an array's values.
    """
    if isinstance(temperature, np.generic) or not hasattr(temperature, "shape"):
        return
    if not isinstance(temperature, np.ndarray) or temperature.any():
        raise ValueError(f"{op}: uniforms must be given with an array of temperatures, got None")


class Shaping(NamedTuple):
    """The filters and the penalties."""

    top_k: SmallInts | None
    top_p: SmallFloats | None
    min_p: SmallFloats | None
    counts: Int32s | None
    presence_penalty: SmallFloats | None
    repetition_penalty: SmallFloats | None

    def check(self, p: Planner, logits: Layout) -> None:
        """The axes L and vocabulary must have been matched."""
        top_k, top_p, min_p, counts, presence, repetition = self
        for setting in (top_k, top_p, min_p):
            per_item(setting, logits.shape[0])
        p.match(counts, "L", "vocabulary")
        if counts is None and (penalty := presence or repetition):
            refuse("counts", f"be given with {penalty.name}", None)
        if top_k or top_p or min_p:
            check_count(logits, "tokens to be filtered", logits.shape[-1], 0, kernels.MAX_FILTERED)
        p.bound(top_k, 0, 2**31 - 1, "not be negative")
        p.bound(top_p, 0.0, 1.0, "be in [0, 1]")
        p.bound(min_p, 0.0, 1.0, "be in [0, 1]")
        check_penalties(p, logits.shape[0], repetition, presence)

    def params(
        self, logits: Layout, temperature: Layout | None, uniforms: Layout | None, tokens: Layout
    ) -> kernels.SampleParams:
        lanes, *_, vocabulary = logits.shape
        return kernels.SampleParams(
            logits=logits,
            temperature=temperature,
            uniforms=uniforms,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            counts=self.counts,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            tokens=tokens,
            lanes=lanes,
            vocabulary=vocabulary,
            segments=ceil_div(vocabulary, kernels.SEGMENT),
        )


class Scratch(NamedTuple):
    """What a GPU's stages hand on. Some of it is needed only if a lane can ask for it."""

    summaries: Layout
    copies: Layout | None  # of the logits, after any penalties
    kept: Layout | None  # the summaries of what the filters leave


def scratch_for(p: Planner, params: kernels.SampleParams, rows: int) -> Scratch:
    sampled = params.temperature and params.uniforms
    filtered = sampled and (params.top_k or params.top_p or params.min_p)
    copied = filtered or (sampled and params.counts)
    summaries = (rows, params.segments, 4)
    return Scratch(
        p.scratch(summaries, "uint32"),
        p.scratch((rows, params.segments, kernels.SEGMENT), "float32") if copied else None,
        p.scratch(summaries, "uint32") if filtered else None,
    )

"""Written by scripts/kernels from the sources of family `sampling`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
from metalrt._plan.layout import Layout

ADJUST_THREADS: Final = 256
DRAW_THREADS: Final = 512
MAX_FILTERED: Final = 8388608
SEGMENT: Final = 1024

class SampleParams(NamedTuple):
    logits: Layout | None = None
    temperature: Layout | None = None
    uniforms: Layout | None = None
    top_k: Layout | None = None
    top_p: Layout | None = None
    min_p: Layout | None = None
    counts: Layout | None = None
    presence_penalty: Layout | None = None
    repetition_penalty: Layout | None = None
    tokens: Layout | None = None
    lanes: int = 0
    vocabulary: int = 0
    segments: int = 0

class AdjustParams(NamedTuple):
    logits: Layout | None = None
    adjusted: Layout | None = None
    drafts: Layout | None = None
    counts: Layout | None = None
    bias: Layout | None = None
    seen: Layout | None = None
    allowed: Layout | None = None
    repetition_penalty: Layout | None = None
    presence_penalty: Layout | None = None
    frequency_penalty: Layout | None = None
    lanes: int = 0
    rows: int = 0
    vocabulary: int = 0

class LogprobsParams(NamedTuple):
    logits: Layout | None = None
    tokens: Layout | None = None
    logprob: Layout | None = None
    top_logprobs: Layout | None = None
    top_tokens: Layout | None = None
    lanes: int = 0
    rows: int = 0
    vocabulary: int = 0
    top: int = 0
    segments: int = 0
    parts: int = 0

class UniformsParams(NamedTuple):
    seeds: Layout | None = None
    positions: Layout | None = None
    values: Layout | None = None
    lanes: int = 0
    draws: int = 0

def adjust_logits(p: Dispatches, params: AdjustParams, groups: Grid, threads: int) -> None:
    pointers = [params.logits, params.drafts, params.counts, params.seen, params.repetition_penalty,
        params.presence_penalty, params.frequency_penalty, params.bias, params.allowed,
        params.adjusted]
    p.launch("adjust_logits", [], params, pointers, groups, threads)

def logprobs_scan(p: Dispatches, params: LogprobsParams, groups: Grid, threads: int, *, T: str,
        summaries: Layout | None) -> None:
    pointers = [params.logits, summaries]
    p.launch("logprobs_scan", [T], params, pointers, groups, threads)

def logprobs_finish(p: Dispatches, params: LogprobsParams, groups: Grid, threads: int, *,
        summaries: Layout | None, values: Layout | None, indices: Layout | None) -> None:
    pointers = [params.logits, params.tokens, summaries, values, indices, params.logprob,
        params.top_logprobs, params.top_tokens]
    p.launch("logprobs_finish", [], params, pointers, groups, threads)

def sample_draw(p: Dispatches, params: SampleParams, groups: Grid, threads: int, *,
        summaries: Layout | None, copies: Layout | None, kept: Layout | None) -> None:
    pointers = [params.logits, params.temperature, params.uniforms, params.top_k, params.top_p,
        params.min_p, params.presence_penalty, params.repetition_penalty, summaries, copies, kept,
        params.tokens]
    p.launch("sample_draw", [], params, pointers, groups, threads)

def sample_scan(p: Dispatches, params: SampleParams, groups: Grid, threads: int, *, T: str,
        summaries: Layout | None, copies: Layout | None) -> None:
    pointers = [params.logits, params.temperature, params.top_k, params.top_p, params.min_p,
        params.counts, params.presence_penalty, params.repetition_penalty, summaries, copies]
    p.launch("sample_scan", [T], params, pointers, groups, threads)

def uniforms_fill(p: Dispatches, params: UniformsParams, groups: Grid, threads: int) -> None:
    pointers = [params.seeds, params.positions, params.values]
    p.launch("uniforms_fill", [], params, pointers, groups, threads)

def cpu_adjust_logits(p: Dispatches, params: AdjustParams) -> None:
    pointers = [params.logits, params.drafts, params.counts, params.seen, params.repetition_penalty,
        params.presence_penalty, params.frequency_penalty, params.bias, params.allowed,
        params.adjusted]
    p.on_cpu("adjust_logits", params, pointers, [9])

def cpu_logprobs(p: Dispatches, params: LogprobsParams) -> None:
    pointers = [params.logits, params.tokens, params.logprob, params.top_logprobs,
        params.top_tokens]
    p.on_cpu("logprobs", params, pointers, [2, 3, 4])

def cpu_sample(p: Dispatches, params: SampleParams) -> None:
    pointers = [params.logits, params.temperature, params.uniforms, params.top_k, params.top_p,
        params.min_p, params.counts, params.presence_penalty, params.repetition_penalty,
        params.tokens]
    p.on_cpu("sample", params, pointers, [9])

def cpu_uniforms(p: Dispatches, params: UniformsParams) -> None:
    pointers = [params.seeds, params.positions, params.values]
    p.on_cpu("uniforms", params, pointers, [2])

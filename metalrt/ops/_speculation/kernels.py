"""Written by scripts/kernels from the sources of family `speculation`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
from metalrt._plan.layout import Layout
from metalrt.ops._sampling.kernels import SampleParams

MAX_CANDIDATES: Final = 32
MAX_DRAFTS: Final = 4096
MAX_RANK: Final = 4096
MAX_ROWS: Final = 64
THREADS: Final = 512
TILE: Final = 4
WAVE_ROWS: Final = 16

class SelectorParams(NamedTuple):
    logits: Layout | None = None
    hidden: Layout | None = None
    predecessor: Layout | None = None
    successor: Layout | None = None
    anchors: Layout | None = None
    temperature: Layout | None = None
    uniforms: Layout | None = None
    tokens: Layout | None = None
    confidence: Layout | None = None
    candidates: Layout | None = None
    probabilities: Layout | None = None
    lanes: int = 0
    drafts: int = 0
    width: int = 0
    vocabulary: int = 0
    rank: int = 0
    parts: int = 0

class VerifyRowsParams(NamedTuple):
    confidence: Layout | None = None
    cost: Layout | None = None
    intercept: Layout | None = None
    maximum: Layout | None = None
    rows: Layout | None = None
    lanes: int = 0
    drafts: int = 0
    slope: float = 0
    every_row: int = 0
    lookahead: int = 0

class AcceptParams(NamedTuple):
    sampling: SampleParams = SampleParams()
    drafted: Layout | None = None
    candidates: Layout | None = None
    probabilities: Layout | None = None
    rows: Layout | None = None
    keep: Layout | None = None
    anchors: Layout | None = None
    drafts: int = 0
    width: int = 0
    first_row: int = 0
    wave_rows: int = 0
    scan_stride: int = 0
    has_cuts: int = 0

class DynamicConvParams(NamedTuple):
    x: Layout | None = None
    residual: Layout | None = None
    y: Layout | None = None
    base: Layout | None = None
    delta: Layout | None = None
    lanes: int = 0
    rows: int = 0
    width: int = 0
    taps: int = 0
    group: int = 0

def accept_filter(p: Dispatches, params: AcceptParams, groups: Grid, threads: int, *,
        progress: Layout | None, summaries: Layout | None, copies: Layout | None,
        kept: Layout | None, cuts: Layout | None) -> None:
    pointers = [params.drafted, params.candidates, params.sampling.temperature,
        params.sampling.top_k, params.sampling.top_p, params.sampling.min_p,
        params.sampling.presence_penalty, params.sampling.repetition_penalty, params.rows, progress,
        summaries, copies, kept, cuts]
    p.launch("accept_filter", [], params, pointers, groups, threads)

def accept_scan(p: Dispatches, params: AcceptParams, groups: Grid, threads: int, *, T: str,
        progress: Layout | None, summaries: Layout | None, copies: Layout | None) -> None:
    pointers = [params.sampling.logits, params.drafted, params.candidates,
        params.sampling.temperature, params.sampling.top_k, params.sampling.top_p,
        params.sampling.min_p, params.sampling.counts, params.sampling.presence_penalty,
        params.sampling.repetition_penalty, params.rows, progress, summaries, copies]
    p.launch("accept_scan", [T], params, pointers, groups, threads)

def accept_settle(p: Dispatches, params: AcceptParams, groups: Grid, threads: int, *,
        summaries: Layout | None, copies: Layout | None, cuts: Layout | None,
        progress: Layout | None, progress_out: Layout | None) -> None:
    pointers = [params.sampling.logits, params.drafted, params.candidates, params.probabilities,
        params.sampling.temperature, params.sampling.uniforms, params.rows, summaries, copies, cuts,
        progress, progress_out, params.keep, params.sampling.tokens, params.anchors]
    p.launch("accept_settle", [], params, pointers, groups, threads)

def selector_edges(p: Dispatches, params: SelectorParams, groups: Grid, threads: int, *, H: str,
        P: str, S: str, partial_values: Layout | None, partial_indices: Layout | None,
        merged: Layout | None, choices: Layout | None, chances: Layout | None) -> None:
    pointers = [partial_values, partial_indices, params.hidden, params.predecessor,
        params.successor, params.anchors, params.temperature, params.uniforms, merged, choices,
        chances]
    p.launch("selector_edges", [H, P, S], params, pointers, groups, threads)

def selector_walk(p: Dispatches, params: SelectorParams, groups: Grid, threads: int, *,
        merged: Layout | None, choices: Layout | None, chances: Layout | None) -> None:
    pointers = [merged, choices, chances, params.tokens, params.candidates, params.probabilities,
        params.confidence]
    p.launch("selector_walk", [], params, pointers, groups, threads)

def dynamic_conv(p: Dispatches, params: DynamicConvParams, groups: Grid, threads: int) -> None:
    pointers = [params.x, params.base, params.delta, params.residual, params.y]
    p.launch("dynamic_conv", [], params, pointers, groups, threads)

def verify_rows(p: Dispatches, params: VerifyRowsParams, groups: Grid, threads: int, *,
        Slots: int | str) -> None:
    pointers = [params.confidence, params.cost, params.intercept, params.maximum, params.rows]
    p.launch("verify_rows", [Slots], params, pointers, groups, threads)

def cpu_accept(p: Dispatches, params: AcceptParams) -> None:
    pointers = [params.sampling.logits, params.drafted, params.candidates, params.probabilities,
        params.sampling.temperature, params.sampling.uniforms, params.rows, params.sampling.top_k,
        params.sampling.top_p, params.sampling.min_p, params.sampling.counts,
        params.sampling.presence_penalty, params.sampling.repetition_penalty, params.keep,
        params.sampling.tokens, params.anchors]
    p.on_cpu("accept", params, pointers, [13, 14, 15])

def cpu_dflash2_select(p: Dispatches, params: SelectorParams) -> None:
    pointers = [params.logits, params.hidden, params.predecessor, params.successor, params.anchors,
        params.temperature, params.uniforms, params.tokens, params.candidates, params.probabilities,
        params.confidence]
    p.on_cpu("dflash2_select", params, pointers, [7, 8, 9, 10])

def cpu_dynamic_conv(p: Dispatches, params: DynamicConvParams) -> None:
    pointers = [params.x, params.base, params.delta, params.residual, params.y]
    p.on_cpu("dynamic_conv", params, pointers, [4])

def cpu_verify_rows(p: Dispatches, params: VerifyRowsParams) -> None:
    pointers = [params.confidence, params.cost, params.intercept, params.maximum, params.rows]
    p.on_cpu("verify_rows", params, pointers, [4])

"""Written by scripts/kernels from the sources of family `speculation`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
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

@shader(AcceptParams)
def accept_filter(*, progress: Layout | None, summaries: Layout | None, copies: Layout | None,
        kept: Layout | None, cuts: Layout | None) -> None: ...

@shader(AcceptParams)
def accept_scan(*, T: str, progress: Layout | None, summaries: Layout | None,
        copies: Layout | None) -> None: ...

@shader(AcceptParams)
def accept_settle(*, summaries: Layout | None, copies: Layout | None, cuts: Layout | None,
        progress: Layout | None, progress_out: Layout | None) -> None: ...

@shader(SelectorParams)
def selector_edges(*, H: str, P: str, S: str, partial_values: Layout | None,
        partial_indices: Layout | None, merged: Layout | None, choices: Layout | None,
        chances: Layout | None) -> None: ...

@shader(SelectorParams)
def selector_walk(*, merged: Layout | None, choices: Layout | None,
        chances: Layout | None) -> None: ...

@shader(DynamicConvParams)
def dynamic_conv() -> None: ...

@shader(VerifyRowsParams)
def verify_rows(*, Slots: int | str) -> None: ...

@cpu_kernel(AcceptParams, "logits", "drafted", "candidates", "probabilities", "temperature",
        "uniforms", "rows", "top_k", "top_p", "min_p", "counts", "presence_penalty",
        "repetition_penalty", "keep!", "tokens!", "anchors!")
def cpu_accept() -> None: ...

@cpu_kernel(SelectorParams, "logits", "hidden", "predecessor", "successor", "anchors",
        "temperature", "uniforms", "tokens!", "candidates!", "probabilities!", "confidence!")
def cpu_dflash2_select() -> None: ...

@cpu_kernel(DynamicConvParams, "x", "base", "delta", "residual", "y!")
def cpu_dynamic_conv() -> None: ...

@cpu_kernel(VerifyRowsParams, "confidence", "cost", "intercept", "maximum", "rows!")
def cpu_verify_rows() -> None: ...

"""Written by scripts/kernels from the sources of family `sampling`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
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

@shader(AdjustParams)
def adjust_logits() -> None: ...

@shader(LogprobsParams)
def logprobs_scan(*, T: str, summaries: Layout | None) -> None: ...

@shader(LogprobsParams)
def logprobs_finish(*, summaries: Layout | None, values: Layout | None,
        indices: Layout | None) -> None: ...

@shader(SampleParams)
def sample_draw(*, summaries: Layout | None, copies: Layout | None,
        kept: Layout | None) -> None: ...

@shader(SampleParams)
def sample_scan(*, T: str, summaries: Layout | None, copies: Layout | None) -> None: ...

@shader(UniformsParams)
def uniforms_fill() -> None: ...

@cpu_kernel(AdjustParams, "logits", "drafts", "counts", "seen", "repetition_penalty",
        "presence_penalty", "frequency_penalty", "bias", "allowed", "adjusted!")
def cpu_adjust_logits() -> None: ...

@cpu_kernel(LogprobsParams, "logits", "tokens", "logprob!", "top_logprobs!", "top_tokens!")
def cpu_logprobs() -> None: ...

@cpu_kernel(SampleParams, "logits", "temperature", "uniforms", "top_k", "top_p", "min_p", "counts",
        "presence_penalty", "repetition_penalty", "tokens!")
def cpu_sample() -> None: ...

@cpu_kernel(UniformsParams, "seeds", "positions", "values!")
def cpu_uniforms() -> None: ...

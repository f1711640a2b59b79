"""Written by scripts/kernels from the sources of family `topk`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout

BATCH_ROUNDS: Final = 8
SHORT_ROW: Final = 512
TOPK_LISTS: Final = 2
TOPK_PARTS: Final = 1
TOPK_THREADS: Final = 512
TOPK_WHOLE: Final = 0

class TopkParams(NamedTuple):
    scores: Layout | None = None
    lengths: Layout | None = None
    values: Layout | None = None
    indices: Layout | None = None
    outer: int = 0
    rows: int = 0
    length: int = 0
    k: int = 0
    ratio: int = 0
    first_row: int = 0
    offset: int = 0
    part_length: int = 0
    stage: int = 0

@shader(TopkParams)
def topk_select(*, Buckets: int | str, origins: Layout | None) -> None: ...

@shader(TopkParams)
def topk_merge_lists(*, origins: Layout | None) -> None: ...

@shader(TopkParams)
def topk_short() -> None: ...

@cpu_kernel(TopkParams, "scores", "lengths", "values!", "indices!")
def cpu_topk() -> None: ...

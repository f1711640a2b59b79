"""Written by scripts/kernels from the sources of family `topk`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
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

def topk_select(p: Dispatches, params: TopkParams, groups: Grid, threads: int, *,
        Buckets: int | str, origins: Layout | None) -> None:
    pointers = [params.scores, origins, params.lengths, params.values, params.indices]
    p.launch("topk_select", [Buckets], params, pointers, groups, threads)

def topk_merge_lists(p: Dispatches, params: TopkParams, groups: Grid, threads: int, *,
        origins: Layout | None) -> None:
    pointers = [params.scores, origins, params.lengths, params.values, params.indices]
    p.launch("topk_merge_lists", [], params, pointers, groups, threads)

def topk_short(p: Dispatches, params: TopkParams, groups: Grid, threads: int) -> None:
    pointers = [params.scores, params.lengths, params.values, params.indices]
    p.launch("topk_short", [], params, pointers, groups, threads)

def cpu_topk(p: Dispatches, params: TopkParams) -> None:
    pointers = [params.scores, params.lengths, params.values, params.indices]
    p.on_cpu("topk", params, pointers, [2, 3])

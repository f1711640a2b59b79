"""Written by scripts/kernels from the sources of family `indexer`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout
from metalrt.ops._shared.kernels import BatchParams

MOST_SIMDS: Final = 8
TILE: Final = 16

class IndexerRowsParams(NamedTuple):
    start_pos: Layout | None = None
    batch: BatchParams = BatchParams()

class IndexerParams(NamedTuple):
    q: Layout | None = None
    keys: Layout | None = None
    weights: Layout | None = None
    start_pos: Layout | None = None
    sources: Layout | None = None
    page_table: Layout | None = None
    result: Layout | None = None
    batch: int = 0
    queries: int = 0
    heads: int = 0
    dim: int = 0
    length: int = 0
    pool: int = 0
    page_size: int = 0
    ratio: int = 0
    selecting: int = 0
    k: int = 0
    offset: int = 0
    first_query: int = 0
    group_queries: int = 0
    key_groups: int = 0

@shader(IndexerParams)
def indexer_scores(*, T: str, Held: str, Matrix: bool, Steps: int | str, KeyTiles: int | str,
        Direct: bool, Threads: int | str) -> None: ...

@shader(IndexerParams)
def indexer_scores_plain() -> None: ...

@shader(IndexerRowsParams)
def indexer_rows(*, starts: Layout | None, sources: Layout | None) -> None: ...

@cpu_kernel(IndexerParams, "q", "keys", "weights", "start_pos", "sources", "page_table", "result!")
def cpu_indexer() -> None: ...

@cpu_kernel(IndexerRowsParams, "start_pos", "offsets", "lengths", "slots", "starts!", "sources!")
def cpu_indexer_rows(*, starts: Layout | None, sources: Layout | None) -> None: ...

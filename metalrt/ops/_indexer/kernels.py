"""Written by scripts/kernels from the sources of family `indexer`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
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

def indexer_scores(p: Dispatches, params: IndexerParams, groups: Grid, threads: int, *, T: str,
        Held: str, Matrix: bool, Steps: int | str, KeyTiles: int | str, Direct: bool,
        Threads: int | str) -> None:
    pointers = [params.q, params.keys, params.weights, params.start_pos, params.sources,
        params.page_table, params.result]
    p.launch("indexer_scores", [T, Held, Matrix, Steps, KeyTiles, Direct, Threads],
        params, pointers, groups, threads)

def indexer_scores_plain(p: Dispatches, params: IndexerParams, groups: Grid, threads: int) -> None:
    pointers = [params.q, params.keys, params.weights, params.start_pos, params.sources,
        params.page_table, params.result]
    p.launch("indexer_scores_plain", [], params, pointers, groups, threads)

def indexer_rows(p: Dispatches, params: IndexerRowsParams, groups: Grid, threads: int, *,
        starts: Layout | None, sources: Layout | None) -> None:
    pointers = [params.start_pos, params.batch.offsets, params.batch.lengths, params.batch.slots,
        starts, sources]
    p.launch("indexer_rows", [], params, pointers, groups, threads)

def cpu_indexer(p: Dispatches, params: IndexerParams) -> None:
    pointers = [params.q, params.keys, params.weights, params.start_pos, params.sources,
        params.page_table, params.result]
    p.on_cpu("indexer", params, pointers, [6])

def cpu_indexer_rows(p: Dispatches, params: IndexerRowsParams, *, starts: Layout | None,
        sources: Layout | None) -> None:
    pointers = [params.start_pos, params.batch.offsets, params.batch.lengths, params.batch.slots,
        starts, sources]
    p.on_cpu("indexer_rows", params, pointers, [4, 5])

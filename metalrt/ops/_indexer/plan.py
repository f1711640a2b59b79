"""Plans the indexer on a GPU: its scores, and their selection a tile of queries at a time."""

import functools
from collections.abc import Iterator

from metalrt._plan.dispatches import MAX_GROUPS
from metalrt._plan.layout import Layout, ceil_div, given
from metalrt._plan.planner import Planner
from metalrt.ops._indexer import kernels
from metalrt.ops._indexer.kernels import IndexerParams
from metalrt.ops._topk.plan import Limits, add_topk

_THREADS = 32 * kernels.MOST_SIMDS
_MAX_GRID = MAX_GROUPS[1]
_SCORE_BYTES = 64 << 20  # of a tile of queries


def _score_tile(p: Planner, params: IndexerParams) -> None:
    q, keys, length, tile = given(params.q), given(params.keys), params.length, kernels.TILE
    batch, queries, heads, dim = q.shape
    cores = p.target.cores
    # A group loops over keys, so that a long cache of which little is visible launches few.
    most_key_groups = ceil_div(8 * cores, batch)
    # A thread holds half as many values as a key has elements.
    spacious = p.target.many_registers or dim <= 128
    if not heads or not 0 < dim <= 256 or not (spacious or keys.itemsize == 2):
        key_groups = min(ceil_div(length, kernels.MOST_SIMDS), most_key_groups)
        params = params._replace(queries=queries, key_groups=key_groups)
        return kernels.indexer_scores_plain(p, params, (key_groups, queries, batch), _THREADS)

    dtype = q.dtype if q.dtype == keys.dtype else "float32"
    steps = 2 * ceil_div(dim, 2 * tile)
    # Packed factors leave registers for more keys.
    key_tiles = 2 if p.target.tensor_cores and dtype != "float32" and steps <= 10 else 1
    threads = _THREADS
    if key_tiles == 2 and steps <= 8 and heads > tile:
        # The same keys in half the SIMD groups, so the staged heads are read half as often.
        key_tiles, threads = 4, _THREADS // 2
    key_groups = min(ceil_div(length, threads // 32 * key_tiles * tile), most_key_groups)
    # Each query of a group spreads the cost of loading the keys, but every core must have work.
    # With start positions, many of the groups may have none.
    most_queries = 32 if params.start_pos is None else 16
    query_groups = max(2 * cores // (key_groups * batch), ceil_div(queries, most_queries))
    group_queries = ceil_div(queries, query_groups)
    kernels.indexer_scores(
        p,
        params._replace(queries=queries, group_queries=group_queries, key_groups=key_groups),
        (key_groups, ceil_div(queries, group_queries), batch),
        threads,
        T=dtype,
        Held="float32" if spacious or p.target.tensor_cores else keys.dtype,
        Matrix=p.target.has_matrix,
        Steps=steps,
        KeyTiles=key_tiles,
        Direct=all(x.dtype == dtype and x.aligned for x in (q, keys)) and not dim * q.itemsize % 16,
        Threads=threads,
    )


def _even_step(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, max(1, min(most, _MAX_GRID))))


def _part(array: Layout | None, axis: int, first: int, step: int) -> Layout | None:
    if array is None or not array.ndim:
        return array
    return array.narrow(axis, first, min(step, array.shape[axis] - first))


def _tiles(whole: IndexerParams, batch_step: int, query_step: int) -> Iterator[IndexerParams]:
    """The parameters of each tile, with every array narrowed to it."""
    for first in range(0, whole.batch, batch_step):
        rows = functools.partial(_part, axis=0, first=first, step=batch_step)
        for query in range(0, whole.queries, query_step):
            arrays = whole.q, whole.weights, whole.result
            q, weights, result = (_part(rows(x), 1, query, query_step) for x in arrays)
            tile = whole._replace(q=q, weights=weights, result=result, first_query=query)
            if whole.sources:
                own = whole.start_pos, whole.sources
                starts, sources = (_part(rows(x), 1, query, query_step) for x in own)
                yield tile._replace(start_pos=starts, sources=sources)
                continue
            yield tile._replace(
                keys=whole.keys if whole.page_table else rows(whole.keys),
                page_table=rows(whole.page_table),
                start_pos=rows(whole.start_pos),
            )


def add_scores(p: Planner, whole: IndexerParams) -> None:
    for tile in _tiles(whole, _MAX_GRID, _MAX_GRID):
        _score_tile(p, tile)


def add_selection(p: Planner, whole: IndexerParams) -> None:
    pitch = ceil_div(whole.length, 32) * 32
    rows = _SCORE_BYTES // max(4 * pitch, 1)
    query_step = _even_step(whole.queries, rows)
    batch_step = _even_step(whole.batch, rows // query_step)
    room = p.scratch((batch_step, query_step, pitch), "float32").narrow(2, 0, whole.length)
    shared_scratch = functools.cache(p.scratch)
    for tile in _tiles(whole, batch_step, query_step):
        indices = given(tile.result)
        scores = room.narrow(0, 0, indices.shape[0]).narrow(1, 0, indices.shape[1])
        if whole.length:
            _score_tile(p, tile._replace(result=scores))
        limits = Limits(tile.start_pos, whole.ratio, tile.first_query)
        add_topk(p, scores, None, indices, limits, whole.offset, shared_scratch)

"""Plans the indexer on a GPU: its scores, and their selection a tile of queries at a time."""

import functools
from collections.abc import Iterator
from typing import Any

from metalrt._plan.call import Call
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor
from metalrt.ops._topk.plan import Limits, add_topk

_THREADS = 256
_SIMDS = _THREADS // 32
_TILE = 16
_MAX_HELD_DIM = 256
_MAX_GRID = 65535
_SCORE_BYTES = 64 << 20  # of a tile of queries


def _packs_factors(target: Target, dtype: str) -> bool:
    """Only tensor cores keep 16-bit factors packed, which leaves registers for more keys."""
    return target.kind == "cuda" and target.has_matrix and dtype != "float32"


def _add_scores(planner: Planner, fields: dict[str, Any]) -> None:
    q, keys, length = fields["q"], fields["keys"], fields["length"]
    batch, queries, heads, dim = q.shape
    cores = planner.target.cores
    # A group loops over keys, so that a long cache of which little is visible launches few.
    most_key_groups = ceil_div(8 * cores, batch)
    if not heads or not 0 < dim <= _MAX_HELD_DIM:
        key_groups = min(ceil_div(length, _SIMDS), most_key_groups)
        fields.update(queries=queries, key_groups=key_groups)
        planner.dispatch("indexer_scores_plain", fields, (key_groups, queries, batch), _THREADS)
        return

    dtype = q.dtype if q.dtype == keys.dtype else "float32"
    steps = 2 * ceil_div(dim, 2 * _TILE)
    key_tiles = 2 if _packs_factors(planner.target, dtype) and steps <= 10 else 1
    threads = _THREADS
    if key_tiles == 2 and steps <= 8 and heads > _TILE:
        # The same keys in half the SIMD groups, so the staged heads are read half as often.
        key_tiles, threads = 4, _THREADS // 2
    key_groups = min(ceil_div(length, threads // 32 * key_tiles * _TILE), most_key_groups)
    # Each query of a group spreads the cost of loading the keys, but every core must have work.
    # With start positions, many of the groups may have none.
    most_queries = 32 if fields["start_pos"] is None else 16
    query_groups = max(2 * cores // (key_groups * batch), ceil_div(queries, most_queries))
    group_queries = ceil_div(queries, query_groups)
    fields.update(queries=queries, group_queries=group_queries, key_groups=key_groups)
    planner.dispatch(
        "indexer_scores",
        fields,
        (key_groups, ceil_div(queries, group_queries), batch),
        threads,
        T=dtype,
        Matrix=planner.target.has_matrix,
        Steps=steps,
        KeyTiles=key_tiles,
        Direct=all(t.dtype == dtype and t.aligned for t in (q, keys)) and not dim * q.itemsize % 16,
        Threads=threads,
    )


def _even_step(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, max(1, min(most, _MAX_GRID))))


def _tiles(call: Call, batch_step: int, query_step: int) -> Iterator[dict[str, Any]]:
    """The kernels' fields for each tile, with every array narrowed to it."""
    per_query = ("q", "weights", "result")
    per_sequence = (*per_query, "start_pos", "keys" if call.page_table is None else "page_table")
    for first in range(0, call.batch, batch_step):
        for first_query in range(0, call.queries, query_step):
            fields = call.fields(first_query=first_query)
            for name in per_sequence:
                if fields[name] is not None and fields[name].ndim:
                    fields[name] = fields[name].narrow(
                        0, first, min(batch_step, call.batch - first)
                    )
            for name in per_query:
                count = min(query_step, call.queries - first_query)
                fields[name] = fields[name].narrow(1, first_query, count)
            yield fields


def plan_scores(planner: Planner, call: Call) -> None:
    for fields in _tiles(call, _MAX_GRID, _MAX_GRID):
        _add_scores(planner, fields)


def plan_selection(planner: Planner, call: Call) -> None:
    pitch = ceil_div(call.length, 32) * 32
    rows = _SCORE_BYTES // max(4 * pitch, 1)
    query_step = _even_step(call.queries, rows)
    batch_step = _even_step(call.batch, rows // query_step)
    scores = planner.scratch((batch_step, query_step, pitch), "float32").narrow(2, 0, call.length)
    shared_scratch = functools.cache(planner.scratch)
    for fields in _tiles(call, batch_step, query_step):
        indices: Tensor = fields["result"]
        tile = scores.narrow(0, 0, indices.shape[0]).narrow(1, 0, indices.shape[1])
        if call.length:
            _add_scores(planner, fields | {"result": tile})
        limits = Limits(fields["start_pos"], call.ratio, fields["first_query"])
        add_topk(planner, tile, None, indices, limits, call.offset, shared_scratch)

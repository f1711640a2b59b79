"""The private op that makes the queries and keys of an indexer that scores whole blocks."""

from typing import Annotated

from metalrt._batch import Batch
from metalrt._op import op
from metalrt._plan.checks import per_item, within
from metalrt._plan.declaration import Floats, SmallInts, State, Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints
from metalrt.ops._attention import kernels
from metalrt.ops._attention.rope import Rope
from metalrt.ops._shared.sequences import MAX_AXIS, BatchArrays, check_batch, count_spans

_THREADS = 128


@op("block_keys", results=("y",))
def _block_keys(
    p: Planner,
    q: Floats,
    k: Floats,
    keys: State,
    start_pos: SmallInts,
    page_table: SmallInts,
    frequencies: Annotated[Layout, Takes(("float32",))],
    q_norm: Floats,
    k_norm: Floats,
    arrays: BatchArrays,
    *,
    ratio: int,
    rope_scale: float,
    eps: float,
    max_tokens: int | None,
) -> None:
    _, _, heads, dim = p.match(q, "B", "T", "H", "d")
    p.match(k, "B", "T", 1, "d")
    pool, page_size, _, _ = p.match(keys, "pool", "page size", 1, "d")
    p.match(q_norm, "d")
    p.match(k_norm, "d")
    turned = within("frequencies", p.match(frequencies, "F")[0], 0, dim // 2)
    batch = check_batch(p, arrays._replace(fresh=None, keep=None), max_tokens, q, page_table)
    per_item(start_pos, batch.sequences)
    (y,) = p.results((q.shape, keys.dtype), states=[keys])
    params = kernels.AttentionParams(
        q=p.dense_rows(q),
        k=p.dense_rows(k),
        y=p.dense_rows(y),
        key_cache=keys,
        start_pos=start_pos,
        page_table=page_table,
        frequencies=p.dense_rows(frequencies),
        q_norm=p.dense_rows(q_norm),
        k_norm=p.dense_rows(k_norm),
        batch=batch,
        heads=heads,
        dim=within("d", dim, 1, kernels.SLICE),
        pitch=64 * ceil_div(dim, 64),
        pool=pool,
        page_size=page_size,
        page_shift=-1,
        capacity=min(page_size * p.match(page_table, "slots", "pages")[1], MAX_AXIS),
        block_size=within("ratio", ratio, 1, MAX_AXIS),
        turned=turned,
        scale=1,
        rope_scale=rope_scale,
        eps=eps,
        apart=turned,
        whole_quads=dim % 4 == turned % 4 == 0,
        inverse_dim=1 / dim,
    )
    if p.target.is_cpu:
        kernels.cpu_block_keys(p, params)
    else:
        grid = count_spans(batch, 1, batch.tokens), ceil_div(32 * (heads + 1), _THREADS)
        kernels.block_keys(p, params, grid, _THREADS)


def block_keys(
    q: A,
    k: Array,
    keys: Array,
    start_pos: Ints,
    page_table: Ints,
    *,
    rope: Rope,
    ratio: int,
    batch: Batch,
    out: A | None = None,
) -> A:
    """Stores the keys of finished blocks, and returns `q` normed and turned, in the keys' dtype.

    The token that finishes block j of `ratio` positions gives its key: that token's `k`, normed and
    turned to the block's first position. The queries of padding are zero.

    Args:
        q, k: [B, T, H, d] and [B, T, 1, d], with d up to 256.
        keys: [pool, blocks in a page, 1, d], which `page_table`, [slots, pages], indexes.
        rope: It has both norms, and is not interleaved.
    """
    arrays = q, k, keys, start_pos, page_table, rope.frequencies, rope.q_norm, rope.k_norm
    return _block_keys.run(arrays + batch._arrays, (ratio, rope.scale, rope.eps, batch._bound), out)

"""Attention: stores a call's keys and values in the caches, and attends to those it sees."""

from typing import Annotated, Literal

from metalrt._batch import Batch
from metalrt._op import op
from metalrt._plan.checks import per_item, refuse, within
from metalrt._plan.declaration import Floats, SmallInts, State, Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints
from metalrt.ops._attention import kernels
from metalrt.ops._attention.gpu import add_attention
from metalrt.ops._attention.rope import Rope
from metalrt.ops._shared.sequences import (
    INT32_MAX,
    MAX_AXIS,
    WHOLE_ROWS,
    BatchArrays,
    as_batch,
    check_batch,
    refuse_type,
)

Method = Literal["auto", "chunked"]
_Frequencies = Annotated[Layout, Takes(("float32",), lists=True)]


def _check_caches(
    p: Planner, key_cache: Layout, value_cache: Layout, page_table: Layout | None
) -> int:
    """Returns how many positions a sequence has."""
    axes = ("slots", "N") if page_table is None else ("pool", "page size")
    pool, capacity, _, _ = p.match(key_cache, *axes, "Hkv", "d")
    p.match(value_cache, *axes, "Hkv", "d")
    if page_table is not None:
        capacity *= p.match(page_table, "slots", "pages")[1]
    if max(pool, capacity) > MAX_AXIS:
        limit = f"have at most {MAX_AXIS} pages, and as many positions for a sequence"
        refuse(key_cache, limit, f"{pool} and {capacity}")
    return capacity


@op("attention", results=("y",))
def _attention(
    p: Planner,
    q: Floats,
    k: Floats | None,
    v: Floats | None,
    key_cache: State,
    value_cache: State,
    start_pos: SmallInts,
    page_table: SmallInts | None,
    gate: Floats | None,
    sinks: Floats | None,
    blocks: SmallInts | None,
    frequencies: _Frequencies | None,
    q_norm: Floats | None,
    k_norm: Floats | None,
    offsets: SmallInts | None,
    lengths: SmallInts | None,
    slots: SmallInts | None,
    *,
    scale: float | None,
    causal: bool,
    window: int | None,
    first_key: int,
    block_size: int,
    method: Method,
    outputs: bool,
    max_tokens: int | None,
    interleaved: bool,
    rope_scale: float,
    eps: float,
    v_norm: bool,
) -> None:
    _, _, heads, dim = p.match(q, "B", "T", "H", "d")
    if not 1 <= dim <= kernels.MAX_HEAD_DIM or heads > kernels.MAX_HEADS:
        limits = f"have d in 1..{kernels.MAX_HEAD_DIM} and H up to {kernels.MAX_HEADS}"
        refuse(q, limits, list(q.shape))
    if (k is None) != (v is None):
        refuse("k and v", "both be given or both be None", "one of them")
    p.match(k, "B", "T", "Hkv", "d")
    p.match(v, "B", "T", "Hkv", "d")
    p.match(gate, "B", "T", "H", "d")
    p.match(sinks, "H")
    capacity, kv_heads = _check_caches(p, key_cache, value_cache, page_table), key_cache.shape[2]
    if not kv_heads or not heads or heads % kv_heads:
        refuse(q, f"have H a positive multiple of Hkv = {kv_heads}", list(q.shape))
    listed = 0 if blocks is None else p.match(blocks, "B", "T", "K")[2]
    within("block_size", block_size, 1, MAX_AXIS // (listed + 1))
    if blocks is not None and (window is not None or first_key or not causal):
        given = f"{causal}, {window} and {first_key}"
        refuse("blocks", "come with causal=True, no window and no first_key", given)
    arrays = BatchArrays(offsets, lengths, slots, None, None)
    batch = check_batch(p, arrays, max_tokens, q, page_table or key_cache)
    sequences = q.shape[0] if offsets is None else offsets.size - 1
    per_item(start_pos, sequences)
    p.bound(start_pos, 0, kernels.MAX_START)
    turned = 0 if frequencies is None else p.match(frequencies, "F")[0]
    if 2 * turned > dim:
        refuse("frequencies", f"number at most d / 2 = {dim // 2}", turned)
    p.match(q_norm, "d")
    p.match(k_norm, "d")
    if eps < 0:
        refuse("eps", "not be negative", eps)
    window = INT32_MAX if window is None else within("window", window, 1, INT32_MAX)

    y = p.output((q.shape, q.dtype), outputs, [key_cache, value_cache] if k else [])
    pool, page_size = key_cache.shape[:2]
    shifts = page_size.bit_count() == 1 or page_table is None
    params = kernels.AttentionParams(
        q=y and p.dense_rows(q),
        gate=y and gate and p.dense_rows(gate),
        y=y and p.dense_rows(y),
        k=k and p.dense_rows(k),
        v=v and p.dense_rows(v),
        key_cache=key_cache,
        value_cache=value_cache,
        start_pos=start_pos if sequences else None,
        page_table=page_table,
        frequencies=frequencies and p.dense_rows(frequencies),
        q_norm=q_norm and p.dense_rows(q_norm),
        k_norm=k_norm and p.dense_rows(k_norm),
        sinks=sinks and p.dense_rows(sinks),
        blocks=blocks,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        group=heads // kv_heads,
        dim=dim,
        pitch=64 * ceil_div(dim, 64),
        pool=pool,
        page_size=page_size,
        page_shift=page_size.bit_length() - 1 if shifts else -1,
        capacity=capacity,
        causal=causal,
        stepping=method == "auto",
        window=window,
        first_key=within("first_key", first_key, 0, MAX_AXIS),
        listed=listed,
        block_size=block_size,
        v_norm=v_norm,
        turned=turned,
        interleaved=interleaved,
        scale=dim**-0.5 if scale is None else scale,
        rope_scale=rope_scale,
        eps=eps,
    )
    for array in params:
        if isinstance(array, Layout) and max(map(abs, array.strides), default=0) > INT32_MAX:
            refuse(array, f"have strides of at most {INT32_MAX} elements", list(array.strides))
    (kernels.cpu_attention if p.target.is_cpu else add_attention)(p, params)


def attention(
    q: A,
    k: Array | None,
    v: Array | None,
    key_cache: Array,
    value_cache: Array,
    start_pos: Ints,
    *,
    page_table: Ints | None = None,
    rope: Rope | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    first_key: int = 0,
    gate: Array | None = None,
    sinks: Array | None = None,
    blocks: Ints | None = None,
    block_size: int = 1,
    method: Method = "auto",
    batch: Batch | None = None,
    outputs: bool = True,
    out: A | None = None,
) -> A:
    """Stores k and v in the caches, then returns softmax(scale * q . keys) values, like `q`.

    Token i of a sequence has position start_pos + i. One beyond the cache, or whose page is not in
    the pool, is neither stored nor seen, and a row that sees no key is zero. The time follows the
    visible keys, so with `start_pos` in a buffer one captured call serves every length.

    Args:
        q: [B, T, H, d], with d up to 512. Head h reads KV head h // (H / Hkv).
        k, v: [B, T, Hkv, d]. With None for both, the caches are only read.
        key_cache, value_cache: [slots, N, Hkv, d], or with `page_table` [pool, page size, Hkv, d].
            They are updated in place. A float16 cache saturates at 65504.
        start_pos: A number, or one for each sequence. In an array, a negative one is padding.
        page_table: [slots, pages], the pages of each slot's positions, in order.
        rope: Norms and turns q, and k before it is stored.
        scale: By default d ** -0.5.
        causal: A row sees the keys up to its own position. Otherwise it sees all of this call's.
        window: It sees only the keys that are less than this many positions away.
        first_key: It sees no earlier key whose position is below this one.
        gate: Like `q`. The result is multiplied by its sigmoid.
        sinks: [H], one more logit in each head's softmax, which has no value and is not scaled.
        blocks: [B, T, K], for sparse attention, as from `indexer_topk`. A token that ends n whole
            blocks of `block_size` positions sees the positions after them, and those blocks that
            the first n entries of its list name. Entries outside 0..n - 1 are skipped.
        method: On the CPU, "auto" takes the decode kernels for up to 16 tokens. "chunked" never
            does, so a sequence gives the same bits however it is split into calls.
        batch: How sequences share the call. Its `keep` and `fresh` are ignored.
        outputs: False only stores, and returns None.
    """
    batch = WHOLE_ROWS if batch is None else as_batch("attention", batch)
    if batch._shares_slots and k is not None:
        raise ValueError(f"attention: slots must not repeat, as all store keys, got {batch.slots}")
    if rope is None:
        turning: tuple[object, object, object] = None, None, None
        turning_options = False, 1.0, 0.0, False
    elif isinstance(rope, Rope):
        turning = rope.frequencies, rope.q_norm, rope.k_norm
        turning_options = rope.interleaved, rope.scale, rope.eps, rope.v_norm
    else:
        refuse_type("attention", "rope", "a metalrt.ops.Rope", rope)
    offsets, lengths, slots, _, _ = batch._arrays
    others = (k, v, key_cache, value_cache, start_pos, page_table, gate, sinks, blocks, *turning)
    sight = (causal, window, first_key, block_size)
    options = (scale, *sight, method, outputs, batch._bound, *turning_options)
    return _attention.run((q, *others, offsets, lengths, slots), options, out)

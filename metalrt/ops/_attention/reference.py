"""Attention, one token at a time."""

import numpy as np
from numpy.typing import ArrayLike

from metalrt._batch import Batch
from metalrt.ops._attention.rope import Rope
from metalrt.ops._elementwise.reference import sigmoid
from metalrt.ops._norm.reference import rms_norm
from metalrt.ops._shared.reference import deliver, live_sequences, wide

_MAX_START = 2**30 - 1


def _roped(x: np.ndarray, rope: Rope, gains: object, position: int) -> np.ndarray:
    """x is [heads, d]."""
    if gains is not None:
        x = rms_norm(x, wide(gains), eps=rope.eps)
    angles = position * wide(np.asarray(rope.frequencies, np.float32))
    pairs = np.arange(len(angles))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + len(pairs))
    turned = (x[:, first] + 1j * x[:, second]) * np.exp(1j * angles) * rope.scale
    x = x.copy()
    x[:, first], x[:, second] = turned.real, turned.imag
    return x


def _saturated(x: np.ndarray, cache: np.ndarray) -> np.ndarray:
    return x.clip(-65504, 65504) if cache.dtype == np.float16 else x


def _listed(blocks: np.ndarray, size: int, position: int) -> np.ndarray:
    """The positions that a token sees through its list of blocks."""
    finished = (position + 1) // size
    chosen = [block for block in blocks[:finished] if 0 <= block < finished]
    listed = (size * np.array([*chosen, finished])[:, None] + np.arange(size)).ravel()
    return np.extract(listed <= position, listed)


def attention(
    q: ArrayLike,
    k: ArrayLike | None,
    v: ArrayLike | None,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    start_pos: ArrayLike,
    *,
    page_table: ArrayLike | None = None,
    rope: Rope | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    first_key: int = 0,
    gate: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    blocks: ArrayLike | None = None,
    block_size: int = 1,
    method: str = "auto",
    batch: Batch | None = None,
    outputs: bool = True,
    out: np.ndarray | None = None,
) -> np.ndarray | None:
    """The twin of `metalrt.ops.attention`. It reads this call's keys back from the caches too."""
    storing, rope = k is not None, rope or Rope([])
    q, k, v = wide(q), wide(k if storing else q), wide(v if storing else q)
    v = rms_norm(v, eps=rope.eps) if rope.v_norm else v
    rows, tokens, heads, dim = q.shape
    pool, page_size, kv_heads, _ = key_cache.shape
    table = np.arange(pool)[:, None] if page_table is None else np.asarray(page_table, np.int64)
    starts = np.asarray(start_pos, np.int64)
    sinks = wide(np.full(heads, -np.inf) if sinks is None else sinks).reshape(kv_heads, -1, 1)
    y = np.zeros(q.shape)

    for sequence in live_sequences(batch, rows, tokens, len(table)):
        start = int(starts[sequence.number] if starts.ndim else starts)
        if not 0 <= start <= _MAX_START:
            continue
        row, span = sequence.tokens
        own = dict(enumerate(range(span.start, span.stop), start))  # the token at each position
        pages = np.repeat(table[sequence.slot], page_size)
        positions = np.flatnonzero((pages >= 0) & (pages < pool))  # those that have a cell
        for position in positions[storing & (positions >= start) & (positions < start + len(own))]:
            token, cell = own[position], (pages[position], position % page_size)
            key = _roped(k[row, token], rope, rope.k_norm, position)
            key_cache[cell] = _saturated(key, key_cache)
            value_cache[cell] = _saturated(v[row, token], value_cache)

        for position, token in own.items() if outputs else ():
            seen = positions[positions < (position + 1 if causal else start + len(own))]
            seen = seen if window is None else seen[abs(seen - position) < window]
            seen = seen[seen >= min(first_key, position)]
            if blocks is not None:
                listed = _listed(np.asarray(blocks, np.int64)[row, token], block_size, position)
                seen = listed[np.isin(listed, seen)]
            if not len(seen):
                continue
            keys = wide(key_cache[pages[seen], seen % page_size])  # [seen, Hkv, d]
            values = wide(value_cache[pages[seen], seen % page_size])
            query = _roped(q[row, token], rope, rope.q_norm, position).reshape(kv_heads, -1, dim)
            scores = query @ keys.transpose(1, 2, 0) * (dim**-0.5 if scale is None else scale)
            top = np.maximum(scores.max(-1, keepdims=True), sinks)
            weights = np.exp(scores - top)  # [Hkv, H / Hkv, seen]
            weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - top)
            y[row, token] = (weights @ values.swapaxes(0, 1)).reshape(heads, dim)
            if gate is not None:
                y[row, token] *= sigmoid(wide(np.asarray(gate)[row, token]))

    return deliver(y, out) if outputs else None


def block_keys(
    q: ArrayLike,
    k: ArrayLike,
    keys: np.ndarray,
    start_pos: np.ndarray,
    page_table: np.ndarray,
    *,
    rope: Rope,
    ratio: int,
    batch: Batch,
) -> np.ndarray:
    """The twin of the private op `block_keys`, for positions whose pages are all in the pool."""
    q, k, y = wide(q), wide(k), np.zeros(np.shape(q))
    for sequence in live_sequences(batch, q.shape[0], q.shape[1], len(page_table)):
        row, span = sequence.tokens
        for position, token in enumerate(range(span.start, span.stop), start_pos[sequence.number]):
            y[row, token] = _roped(q[row, token], rope, rope.q_norm, position)
            if (position + 1) % ratio == 0:
                page, cell = divmod(position // ratio, keys.shape[1])
                key = _roped(k[row, token], rope, rope.k_norm, position + 1 - ratio)
                keys[page_table[sequence.slot, page], cell] = key
    return y

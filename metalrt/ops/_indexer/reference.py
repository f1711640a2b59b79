"""The indexer, one query at a time."""

import numpy as np
from numpy.typing import ArrayLike

from metalrt.ops._shared.reference import deliver, wide
from metalrt.ops._topk.reference import topk

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _sequence_keys(keys: np.ndarray, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One sequence's keys, [N, D], and which of them have a page."""
    pool, page_size, dim = keys.shape
    present = (pages >= 0) & (pages < pool)
    gathered = np.zeros((len(pages), page_size, dim))
    gathered[present] = keys[pages[present]]
    return gathered.reshape(len(pages) * page_size, dim), np.repeat(present, page_size)


def indexer_scores(
    q: ArrayLike,
    keys: ArrayLike,
    weights: ArrayLike,
    *,
    start_pos: ArrayLike | None = None,
    ratio: int = 1,
    page_table: ArrayLike | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The twin of `metalrt.ops.indexer_scores`. A score beyond float32's range is not finite."""
    q, keys, weights = wide(q), wide(keys), wide(weights)
    batch, queries, _, _ = q.shape
    table = np.arange(batch)[:, None] if page_table is None else np.asarray(page_table, np.int64)
    length = table.shape[1] * keys.shape[1]

    scores = np.empty((batch, queries, length))
    for b in range(batch):
        own_keys, shown = _sequence_keys(keys, table[b])
        for i in range(queries):
            with np.errstate(invalid="ignore"):
                products = q[b, i] @ own_keys.T  # [H, N]
                row = (weights[b, i][:, None] * np.maximum(products, 0)).sum(axis=0)  # keeps NaN
            kept = shown & (np.abs(row) <= _FLOAT32_MAX)
            if start_pos is not None:
                start = int(np.broadcast_to(start_pos, batch)[b])
                kept &= np.arange(length) < (start + i + 1) // ratio
            scores[b, i] = np.where(kept, row, -np.inf)
    return deliver(scores, out)


def indexer_topk(
    q: ArrayLike,
    keys: ArrayLike,
    weights: ArrayLike,
    *,
    k: int = 512,
    start_pos: ArrayLike | None = None,
    ratio: int = 1,
    offset: int = 0,
    page_table: ArrayLike | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The twin of `metalrt.ops.indexer_topk`."""
    scores = indexer_scores(
        q, keys, weights, start_pos=start_pos, ratio=ratio, page_table=page_table
    )
    values, indices = topk(scores, k)
    return deliver(np.where(np.isfinite(values), indices + offset, -1).astype(np.int32), out)

"""The indexer, one query at a time."""

import numpy as np
from numpy.typing import ArrayLike

from metalrt._batch import Batch
from metalrt.ops._shared.reference import deliver, live_sequences, wide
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
    batch: Batch | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The twin of `metalrt.ops.indexer_scores`. A score beyond float32's range is not finite."""
    q, keys, weights = wide(q), wide(keys), wide(weights)
    table = np.arange(len(keys))[:, None] if page_table is None else np.array(page_table, np.int64)
    length = table.shape[1] * keys.shape[1]

    scores = np.full((*q.shape[:2], length), -np.inf)
    for sequence in live_sequences(batch, len(q), q.shape[1], len(table)):
        own_keys, shown = _sequence_keys(keys, table[sequence.slot])
        starts = np.asarray(0 if start_pos is None else start_pos, np.int64)
        start = int(starts[sequence.number] if starts.ndim else starts)
        if batch is not None and start < 0:
            continue
        b, span = sequence.tokens
        for position, i in enumerate(range(span.start, span.stop), start):
            with np.errstate(invalid="ignore"):
                products = q[b, i] @ own_keys.T  # [H, N]
                row = (weights[b, i][:, None] * np.maximum(products, 0)).sum(axis=0)  # keeps NaN
            kept = shown & (np.abs(row) <= _FLOAT32_MAX)
            if start_pos is not None:
                kept &= np.arange(length) < (position + 1) // ratio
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
    batch: Batch | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The twin of `metalrt.ops.indexer_topk`."""
    scores = indexer_scores(
        q, keys, weights, start_pos=start_pos, ratio=ratio, page_table=page_table, batch=batch
    )
    values, indices = topk(scores, k)
    return deliver(np.where(np.isfinite(values), indices + offset, -1).astype(np.int32), out)

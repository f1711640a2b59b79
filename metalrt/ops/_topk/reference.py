"""Top-k by a stable sort."""

from typing import Any

import numpy as np


def deliver(result: np.ndarray, out: Any) -> Any:
    """The result, in `out` if that was given."""
    if out is None:
        return result
    out[...] = result
    return out


def topk(
    scores: Any, k: int, *, lengths: Any = None, sorted: bool = True, out: Any = None
) -> tuple[Any, Any]:
    """The twin of `metalrt.ops.topk`. It sorts whatever `sorted` says."""
    with np.errstate(invalid="ignore"):  # signalling NaN
        scores = np.asarray(scores).astype(np.float64)  # [..., N]
    *leading, length = scores.shape
    limits = np.asarray(length if lengths is None else lengths)
    limits = np.broadcast_to(limits.reshape(leading) if limits.ndim else limits, leading)

    values = np.full((*leading, k), -np.inf)
    indices = np.full((*leading, k), -1, np.int32)
    for at in np.ndindex(*leading):
        row = scores[at][: max(0, limits[at])]
        eligible = np.flatnonzero(~np.isnan(row))
        best = eligible[np.argsort(-row[eligible], kind="stable")[:k]]
        values[at][: best.size] = row[best]
        indices[at][: best.size] = best
    values_out, indices_out = (None, None) if out is None else out
    return deliver(values, values_out), deliver(indices, indices_out)

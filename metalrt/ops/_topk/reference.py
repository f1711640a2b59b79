"""Top-k by a stable sort."""

import numpy as np
from numpy.typing import ArrayLike

from metalrt.ops._shared.reference import deliver, wide


def topk(
    scores: ArrayLike,
    k: int,
    *,
    lengths: ArrayLike | None = None,
    sorted: bool = True,
    out: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The twin of `metalrt.ops.topk`. It sorts whatever `sorted` says."""
    scores = wide(scores)  # [..., N]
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

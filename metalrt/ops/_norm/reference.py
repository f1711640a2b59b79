"""The RMS norm in float64."""

import numpy as np
from numpy.typing import ArrayLike

from metalrt.ops._shared.reference import deliver, wide


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    residual: ArrayLike | None = None,
    scale: float = 1.0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The twin of `metalrt.ops.rms_norm`."""
    x = wide(x)  # [..., D]
    mean = np.square(x).sum(-1, keepdims=True) / max(x.shape[-1], 1)
    y = x / np.sqrt(mean + eps) * (1 if weight is None else wide(weight))
    return deliver(scale * (y if residual is None else y + wide(residual)), out)

"""The RMS norm in float64."""

import numpy as np
from numpy.typing import ArrayLike

from metalrt.ops._shared.reference import deliver, wide


def rms_norm(
    x: ArrayLike, weight: ArrayLike, *, eps: float = 1e-6, out: np.ndarray | None = None
) -> np.ndarray:
    """The twin of `metalrt.ops.rms_norm`."""
    x = wide(x)  # [..., D]
    mean = np.square(x).sum(-1, keepdims=True) / max(x.shape[-1], 1)
    return deliver(wide(weight) * x / np.sqrt(mean + eps), out)

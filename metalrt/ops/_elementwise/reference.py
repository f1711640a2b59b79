"""Elementwise arithmetic and activations in float64."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from metalrt.ops._shared.reference import deliver, wide


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # NaN
        return np.asarray(np.exp(-np.logaddexp(0, -x)))


_ACTIVATIONS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "signed_sqrt": lambda x: np.sign(x) * np.sqrt(np.maximum(np.abs(x), 1e-6)),
}


def elementwise(
    x: ArrayLike,
    activation: str | None = None,
    *,
    input_scale: float = 1.0,
    scale: float = 1.0,
    times: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    sum_axis: int | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The twin of `metalrt.ops.elementwise`."""
    y = scale * _ACTIVATIONS[activation](input_scale * wide(x))
    y = y if times is None else y * wide(times)
    y = y if sum_axis is None else y.sum(sum_axis)
    return deliver(y if residual is None else y + wide(residual), out)


def add(
    x: ArrayLike, other: ArrayLike, *, scale: float = 1.0, out: np.ndarray | None = None
) -> np.ndarray:
    """The twin of `metalrt.ops.add`."""
    return deliver(wide(x) + scale * wide(other), out)


def multiply(x: ArrayLike, other: ArrayLike, *, out: np.ndarray | None = None) -> np.ndarray:
    """The twin of `metalrt.ops.multiply`."""
    return deliver(wide(x) * wide(other), out)

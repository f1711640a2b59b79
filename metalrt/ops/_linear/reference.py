"""Products in float64. A weight is a Weight, or any array of its values."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metalrt.ops._linear.weight import Weight
from metalrt.ops._norm.reference import rms_norm
from metalrt.ops._shared.reference import deliver, wide

Matrix = Weight | ArrayLike
Doubles = NDArray[np.float64]


def _doubles(array: Matrix) -> Doubles:
    return wide(array.dequantize() if isinstance(array, Weight) else array)


def _normed(x: ArrayLike, norm: ArrayLike | None, eps: float) -> Doubles:
    rows = _doubles(x)
    if norm is None:
        return rows
    return rms_norm(rows, norm, eps=eps)


def _sigmoid(x: Doubles) -> Doubles:
    return np.exp(-np.logaddexp(0, -x))


def embedding(tokens: ArrayLike, table: Matrix, *, out: Doubles | None = None) -> Doubles:
    """The twin of `metalrt.ops.embedding`."""
    rows, ids = _doubles(table), np.asarray(tokens, np.int64)  # [N, K], [...]
    known = (ids >= 0) & (ids < len(rows))
    return deliver(np.where(known[..., None], rows[np.where(known, ids, 0)], 0), out)


def linear(
    x: ArrayLike,
    weight: Matrix,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: Doubles | None = None,
) -> Doubles:
    """The twin of `metalrt.ops.linear`."""
    y = _normed(x, norm, eps) @ _doubles(weight).T  # [..., N]
    for term in (bias, residual):
        y = y if term is None else y + _doubles(term)
    return deliver(y, out)


def swiglu(
    x: ArrayLike,
    gate: Matrix,
    up: Matrix,
    *,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: Doubles | None = None,
) -> Doubles:
    """The twin of `metalrt.ops.swiglu`."""
    rows = _normed(x, norm, eps)
    gates = linear(rows, gate)
    return deliver(gates * _sigmoid(gates) * linear(rows, up), out)


def moe(
    x: ArrayLike,
    router: Matrix,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    *,
    k: int,
    normalize: bool = True,
    shared: tuple[Matrix, Matrix, Matrix, Matrix] | None = None,
    residual: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: Doubles | None = None,
) -> Doubles:
    """The twin of `metalrt.ops.moe`."""
    rows = _normed(x, norm, eps)  # [..., K]
    logits = linear(rows, router)  # [..., E]
    ranks = np.argsort(np.argsort(-logits, axis=-1, kind="stable"), axis=-1)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    counted = weights * (ranks < k) if normalize else weights
    weights /= counted.sum(axis=-1, keepdims=True)

    y = np.zeros_like(rows)
    experts = zip(_doubles(gate), _doubles(up), _doubles(down), strict=True)
    for e, (its_gate, its_up, its_down) in enumerate(experts):
        chosen = ranks[..., e] < k
        result = linear(swiglu(rows[chosen], its_gate, its_up), its_down)
        y[chosen] += weights[chosen][:, e, None] * result
    if shared is not None:
        weight = _sigmoid(rows @ _doubles(shared[3]).reshape(-1, 1))
        y += weight * linear(swiglu(rows, shared[0], shared[1]), shared[2])
    return deliver(y if residual is None else y + _doubles(residual), out)

"""Products in float64. A weight is a Weight, or any array of its values."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metalrt.ops._elementwise.reference import elementwise, sigmoid
from metalrt.ops._linear.weight import Weight
from metalrt.ops._norm.reference import rms_norm
from metalrt.ops._shared.reference import deliver, wide

Matrix = Weight | ArrayLike
Doubles = NDArray[np.float64]


def _doubles(array: Matrix) -> Doubles:
    return wide(array.dequantize() if isinstance(array, Weight) else array)


def _normed(x: ArrayLike, norm: ArrayLike | None, eps: float) -> Doubles:
    return _doubles(x) if norm is None else rms_norm(x, norm, eps=eps)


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
    activation: str = "silu",
    limit: float = 7.0,
    biases: tuple[ArrayLike, ArrayLike] | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: Doubles | None = None,
) -> Doubles:
    """The twin of `metalrt.ops.swiglu`."""
    rows, (gate_bias, up_bias) = _normed(x, norm, eps), biases or (None, None)
    g, u = linear(rows, gate, bias=gate_bias), linear(rows, up, bias=up_bias)
    if activation != "clamped_silu":
        return elementwise(g, activation, times=u, out=out)
    g = np.minimum(g, limit)
    return deliver(g * sigmoid(1.702 * g) * (u.clip(-limit, limit) + 1), out)


def mlp(
    x: ArrayLike,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    *,
    activation: str = "silu",
    residual: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: Doubles | None = None,
) -> Doubles:
    """The twin of `metalrt.ops.mlp`."""
    hidden = swiglu(x, gate, up, activation=activation, norm=norm, eps=eps)
    return linear(hidden, down, residual=residual, out=out)


def route(
    x: ArrayLike,
    router: Matrix,
    *,
    k: int,
    normalize: bool = True,
    bias: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, Doubles]:
    """The twin of `metalrt.ops.route`."""
    logits = linear(x, router, bias=bias, norm=norm, eps=eps)  # [..., E]
    chosen = np.argsort(-logits, axis=-1, kind="stable")[..., :k].astype(np.int32)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights = np.take_along_axis(odds, chosen, axis=-1)
    weights /= (weights if normalize else odds).sum(axis=-1, keepdims=True)
    weights *= 1 if scales is None else wide(scales)[chosen]
    return deliver(chosen, out[0] if out else None), deliver(weights, out[1] if out else None)


def experts(
    x: ArrayLike,
    routing: tuple[ArrayLike, ArrayLike],
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    *,
    activation: str = "silu",
    limit: float = 7.0,
    biases: tuple[ArrayLike, ArrayLike, ArrayLike] | None = None,
    residual: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: Doubles | None = None,
) -> Doubles:
    """The twin of `metalrt.ops.experts`."""
    rows = _normed(x, norm, eps)  # [..., K]
    chosen, weights = np.asarray(routing[0]), wide(routing[1])  # [..., k]
    gates, ups, downs = _doubles(gate), _doubles(up), _doubles(down)
    terms = [wide(bias) for bias in biases] if biases else [np.zeros(len(gates))] * 3
    y = np.zeros_like(rows)
    for e in range(len(gates)):
        used = (chosen == e).any(axis=-1)
        its = terms[0][e], terms[1][e]
        hidden = swiglu(
            rows[used], gates[e], ups[e], activation=activation, limit=limit, biases=its
        )
        weight = np.where(chosen == e, weights, 0).sum(axis=-1, keepdims=True)
        y[used] += weight[used] * linear(hidden, downs[e], bias=terms[2][e])
    return deliver(y if residual is None else y + _doubles(residual), out)


def moe(
    x: ArrayLike,
    router: Matrix,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    *,
    k: int,
    normalize: bool = True,
    router_bias: ArrayLike | None = None,
    activation: str = "silu",
    limit: float = 7.0,
    biases: tuple[ArrayLike, ArrayLike, ArrayLike] | None = None,
    shared: tuple[Matrix, Matrix, Matrix, Matrix] | None = None,
    residual: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    out: Doubles | None = None,
) -> Doubles:
    """The twin of `metalrt.ops.moe`."""
    rows = _normed(x, norm, eps)  # [..., K]
    routing = route(rows, router, k=k, normalize=normalize, bias=router_bias)
    y = experts(rows, routing, gate, up, down, activation=activation, limit=limit, biases=biases)
    if shared is not None:
        hidden = swiglu(rows, shared[0], shared[1], activation=activation, limit=limit)
        y += sigmoid(rows @ _doubles(shared[3]).reshape(-1, 1)) * linear(hidden, shared[2])
    return deliver(y if residual is None else y + _doubles(residual), out)

"""embedding, linear, swiglu and mlp."""

from collections.abc import Sequence
from typing import Annotated, Literal, overload

import numpy as np

from metalrt._core.buffer import Buffer
from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints
from metalrt.ops._linear import kernels
from metalrt.ops._linear.checks import (
    GateActivation,
    check_gating,
    check_input,
    packed,
    single,
    spread,
)
from metalrt.ops._linear.gpu_products import add_feed_forward, add_product
from metalrt.ops._linear.layout import FeedForward, Input, Packed, Packing
from metalrt.ops._linear.routing import plan_input
from metalrt.ops._linear.rows import look_up
from metalrt.ops._linear.sources import Bytes
from metalrt.ops._linear.weight import Weight, require_weight, unpacked


@overload
def embedding(
    tokens: int | Sequence[Ints], table: Weight, *, out: Buffer | None = None
) -> Buffer: ...
@overload
def embedding(tokens: A, table: Weight, *, out: A | None = None) -> A: ...
def embedding(tokens: Ints, table: Weight, *, out: Array | None = None) -> Array:
    """Returns the rows of `table` [N, K] that `tokens` [...] name, as float32 [..., K].

    A token out of range gives zeros if it is in an array, int32 or int64, and is refused in a list.
    """
    require_weight("embedding: table", table)
    if isinstance(tokens, int | np.integer | Sequence):
        ids = np.asarray(tokens)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"embedding: tokens must be integers, got {ids.dtype}")
        for token in ids[(ids < 0) | (ids >= table.shape[-2])][:1]:
            refuse("embedding: tokens", f"be in 0..{table.shape[-2] - 1}", token)
        tokens = table._data.device.array(ids, "int32", storage=table._data.storage)
    return look_up.run((tokens, table._data), (table._packing,), out)


def _cpu_product(
    p: Planner,
    source: Input,
    weight: Packed,
    y: Layout,
    *,
    up: Packed | None = None,
    gating: kernels.Gating | None = None,
    bias: Layout | None = None,
    residual: Layout | None = None,
) -> None:
    """The CPU's `add_product`."""
    (x, norm, eps), packing = source, weight.packing
    params = kernels.ProductsParams(
        x, norm, bias, residual, y, rows=x.shape[0], width=packing.width, eps=eps
    )
    if up and gating:
        params = params._replace(up=up.packing.parts[0].struct(), gating=gating)
    for first in range(0, len(packing.parts), kernels.MAX_PARTS):
        parts = tuple(part.struct() for part in packing.parts[first : first + kernels.MAX_PARTS])
        some = params._replace(parts=parts + params.parts[len(parts) :], part_count=len(parts))
        kernels.cpu_products(p, some, weight=weight.data, up=up and up.data)


@op("linear", results=("y",))
def _linear(
    p: Planner,
    x: Floats,
    weight: Bytes,
    bias: Floats | None,
    residual: Floats | None,
    norm: Floats | None,
    *,
    packing: Packing,
    eps: float,
) -> None:
    check_input(p, x, norm, eps)
    matrix = packed(p, weight, packing, "N", "K")
    p.match(bias, "N")
    p.match(residual, *x.shape[:-1], "N")
    (y,) = p.results(((*x.shape[:-1], packing.rows), x.dtype), over=("residual",))

    source, residual = plan_input(p, x, norm, eps), residual and p.matrix(residual)
    product = _cpu_product if p.target.is_cpu else add_product
    product(p, source, matrix, p.matrix(y), bias=bias, residual=residual)


def linear(
    x: A,
    weight: Weight,
    *,
    bias: Array | None = None,
    residual: Array | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    out: A | None = None,
) -> A:
    """Returns x [..., K] times the transpose of `weight` [N, K], plus `bias` [N] and `residual`.

    The result is [..., N], in x's dtype, and `out` may be `residual`. With `norm` [K], x first goes
    through `rms_norm` with that weight and `eps`.
    """
    require_weight("linear: weight", weight)
    return _linear.run((x, weight._data, bias, residual, norm), (weight._packing, eps), out)


@op("swiglu", results=("y",))
def _swiglu(
    p: Planner,
    x: Floats,
    gate: Bytes,
    up: Bytes,
    gate_bias: Annotated[Floats, "the gate's bias"] | None,
    up_bias: Annotated[Floats, "up's bias"] | None,
    norm: Floats | None,
    *,
    of_gate: Packing,
    of_up: Packing,
    activation: GateActivation,
    limit: float,
    eps: float,
) -> None:
    check_input(p, x, norm, eps)
    matrices = single(p, gate, of_gate, "N", "K"), single(p, up, of_up, "N", "K")
    gating = check_gating(p, activation, limit, (gate_bias, up_bias), "N")
    (y,) = p.results(((*x.shape[:-1], of_gate.rows), x.dtype))

    source = plan_input(p, x, norm, eps)
    product = _cpu_product if p.target.is_cpu else add_product
    product(p, source, matrices[0], p.matrix(y), up=matrices[1], gating=gating)


def swiglu(
    x: A,
    gate: Weight,
    up: Weight,
    *,
    activation: GateActivation = "silu",
    limit: float = 7.0,
    biases: tuple[Array, Array] | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    out: A | None = None,
) -> A:
    """Returns activation(g) * u in one pass, where g = linear(x, gate) and u = linear(x, up).

    "clamped_silu" is gpt-oss's form: g is at most `limit`, u is within ±`limit`, and the result is
    g * sigmoid(1.702 g) * (u + 1). `biases` are those of g and u. `norm` is as in `linear`.
    """
    require_weight("swiglu: gate", gate)
    require_weight("swiglu: up", up)
    rest = gate._data, up._data, *spread("swiglu: biases", biases, "gate", "up"), norm
    return _swiglu.run((x, *rest), (gate._packing, up._packing, activation, limit, eps), out)


@op("mlp", results=("y",))
def _mlp(
    p: Planner,
    x: Floats,
    gate: Bytes,
    up: Bytes,
    down: Bytes,
    residual: Floats | None,
    norm: Floats | None,
    *,
    packings: tuple[Packing, ...],
    activation: Literal["silu", "gelu_tanh"],
    eps: float,
) -> None:
    check_input(p, x, norm, eps)
    network = FeedForward(
        single(p, gate, packings[0], "F", "K"),
        single(p, up, packings[1], "F", "K"),
        packed(p, down, packings[2], "N", "F"),
        check_gating(p, activation, 0, (None, None)),
    )
    p.match(residual, *x.shape[:-1], "N")
    (y,) = p.results(((*x.shape[:-1], packings[2].rows), x.dtype), over=("x", "residual"))

    source, y = plan_input(p, x, norm, eps), p.matrix(y)
    residual = residual and p.matrix(residual)
    if not p.target.is_cpu:
        return add_feed_forward(p, source, network, y, residual)
    hidden = p.scratch((y.shape[0], packings[0].rows), "float32")
    _cpu_product(p, source, network.gate, hidden, up=network.up, gating=network.gating)
    _cpu_product(p, Input(hidden), network.down, y, residual=residual)


def mlp(
    x: A,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    activation: Literal["silu", "gelu_tanh"] = "silu",
    residual: Array | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    out: A | None = None,
) -> A:
    """Returns linear(swiglu(x, gate, up), down) plus `residual`. `out` may be x or `residual`.

    For several rows on a GPU, that takes one dispatch fewer than the two calls.
    """
    data, packings = unpacked("mlp: ", gate, up, down)
    rest = *data, residual, norm
    return _mlp.run((x, *rest), (packings, activation, eps), out)

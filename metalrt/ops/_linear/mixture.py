"""experts, and moe, which is route and experts in one call."""

from typing import Annotated, NamedTuple

from metalrt._core.sink import outside_capture
from metalrt._op import op
from metalrt._plan.checks import refuse, within
from metalrt._plan.declaration import Floats, Takes
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._linear import gpu_moe, kernels
from metalrt.ops._linear.checks import (
    GateActivation,
    check_gating,
    check_input,
    near,
    single,
    spread,
)
from metalrt.ops._linear.layout import FeedForward, Input, Packing, Routing
from metalrt.ops._linear.products import embedding
from metalrt.ops._linear.routing import contiguous_routing, plan_input, plan_routing
from metalrt.ops._linear.sources import Bytes
from metalrt.ops._linear.weight import Weight, require_weight, unpacked

_MATRICES = "gate", "up", "down"


class _Routed(NamedTuple):
    gate: Bytes
    up: Bytes
    down: Bytes
    gate_bias: Annotated[Floats, "the gate's bias"] | None
    up_bias: Annotated[Floats, "up's bias"] | None
    down_bias: Annotated[Floats, "down's bias"] | None


class _Shared(NamedTuple):
    gate: Annotated[Bytes, "the shared gate"] | None
    up: Annotated[Bytes, "the shared up"] | None
    down: Annotated[Bytes, "the shared down"] | None
    vector: Annotated[Floats, "the shared vector"] | None


def _check_routed(
    p: Planner,
    arrays: _Routed,
    packings: tuple[Packing, ...],
    activation: GateActivation,
    limit: float,
) -> FeedForward:
    gate = single(p, arrays.gate, packings[0], "E", "F", "K")
    up = single(p, arrays.up, packings[1], "E", "F", "K")
    down = single(p, arrays.down, packings[2], "E", "K", "F")
    gating = check_gating(p, activation, limit, (arrays.gate_bias, arrays.up_bias), "E", "F")
    p.match(arrays.down_bias, "E", "K")
    return FeedForward(gate, up, down, gating, arrays.down_bias and near(p, arrays.down_bias))


def _check_shared(
    p: Planner, arrays: _Shared, packings: tuple[Packing, ...], gating: kernels.Gating
) -> tuple[FeedForward, Layout] | None:
    """The shared expert and its vector."""
    gate, up, down, vector = arrays
    if gate is None or up is None or down is None or vector is None:
        return None
    p.match(vector, *(1,) * (vector.ndim == 2), "K")
    network = FeedForward(
        single(p, gate, packings[0], "S", "K"),
        single(p, up, packings[1], "S", "K"),
        single(p, down, packings[2], "K", "S"),
        gating._replace(gate_bias=None, up_bias=None),
    )
    return network, vector._replace(shape=vector.shape[-1:], byte_strides=vector.byte_strides[-1:])


def _plan_experts(
    p: Planner,
    source: Input,
    routing: Routing,
    routed: FeedForward,
    shared: tuple[FeedForward, Layout] | None,
    residual: Layout | None,
    y: Layout,
) -> None:
    """`shared` is the shared expert and its vector."""
    residual, y = residual and p.matrix(residual), p.matrix(y)
    if not p.target.is_cpu:
        return gpu_moe.experts(
            p, source, routing, routed, shared[0] if shared else None, residual, y
        )
    matrices = routed[:3], shared[0][:3] if shared else ()
    parts = [[matrix.packing.parts[0].struct() for matrix in network] for network in matrices]
    params = kernels.ExpertsParams(
        source.x,
        source.norm,
        shared[1] if shared else None,
        residual,
        y,
        routed.down_bias,
        routed=kernels.FeedForwardParts(*parts[0]),
        shared=kernels.FeedForwardParts(*parts[1]),
        gating=routed.gating,
        rows=y.shape[0],
        width=y.shape[1],
        experts=routed.down.packing.experts,
        k=routing.chosen.shape[1],
        eps=source.eps,
    )
    kernels.cpu_experts(
        p,
        params,
        chosen=routing.chosen,
        shares=routing.shares,
        gate=routed.gate.data,
        up=routed.up.data,
        down=routed.down.data,
        shared_gate=shared[0].gate.data if shared else None,
        shared_up=shared[0].up.data if shared else None,
        shared_down=shared[0].down.data if shared else None,
    )


@op("experts", results=("y",))
def _experts(
    p: Planner,
    x: Floats,
    chosen: Annotated[Layout, Takes(("int32",)), "the chosen experts"],
    shares: Annotated[Layout, Takes(("float32",)), "the experts' weights"],
    routed: _Routed,
    residual: Floats | None,
    norm: Floats | None,
    *,
    packings: tuple[Packing, ...],
    activation: GateActivation,
    limit: float,
    eps: float,
) -> None:
    check_input(p, x, norm, eps)
    network = _check_routed(p, routed, packings, activation, limit)
    within("k", p.match(chosen, *x.shape[:-1], "k")[-1], 1, packings[0].experts)
    p.match(shares, *chosen.shape)
    p.match(residual, *x.shape[:-1], "K")
    (y,) = p.results((x.shape, x.dtype), over=("x", "residual"))
    routing = contiguous_routing(p, chosen, shares)
    _plan_experts(p, plan_input(p, x, norm, eps), routing, network, None, residual, y)


@op("moe", results=("y",))
def _moe(
    p: Planner,
    x: Floats,
    router: Bytes,
    router_bias: Floats | None,
    routed: _Routed,
    shared: _Shared,
    residual: Floats | None,
    norm: Floats | None,
    *,
    packings: tuple[Packing, ...],
    k: int,
    normalize: bool,
    activation: GateActivation,
    limit: float,
    eps: float,
) -> None:
    check_input(p, x, norm, eps)
    routes = single(p, router, packings[0], "E", "K")
    p.match(router_bias, "E")
    network = _check_routed(p, routed, packings[1:4], activation, limit)
    extra = _check_shared(p, shared, packings[4:], network.gating)
    within("k", k, 1, packings[0].rows)
    p.match(residual, *x.shape[:-1], "K")
    (y,) = p.results((x.shape, x.dtype), over=("x", "residual"))

    source, vector = plan_input(p, x, norm, eps), extra[1] if extra else None
    shape = source.x.shape[0], k
    routing = Routing(p.scratch(shape, "int32"), p.scratch(shape, "float32"))
    if extra and not p.target.is_cpu:
        routing = routing._replace(shared_shares=p.scratch(shape[:1], "float32"))
    plan_routing(p, source, routes, routing, normalize, router_bias, vector=vector)
    _plan_experts(p, source, routing, network, extra, residual, y)


def _as_array(vector: Weight | Array) -> Array:
    if not isinstance(vector, Weight):
        return vector
    if vector.shape[:-1] != (1,):
        refuse("moe: the shared vector", "have shape [1, K]", list(vector.shape))
    if vector._vector is None:
        vector._vector = outside_capture(embedding, 0, vector)
    return vector._vector


def experts(
    x: A,
    routing: tuple[Array, Array],
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    activation: GateActivation = "silu",
    limit: float = 7.0,
    biases: tuple[Array, Array, Array] | None = None,
    residual: Array | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    out: A | None = None,
) -> A:
    """Returns the weighted sum of the chosen experts for each row of x [..., K], plus `residual`.

    `routing` is (chosen, weights), as `route` gives them; an expert out of range adds nothing.
    Expert e gives linear(swiglu(x, gate[e], up[e]), down[e]), where `gate` and `up` are [E, F, K]
    and `down` is [E, K, F]. `biases` are those of the three, [E, F], [E, F] and [E, K]. The other
    options are `swiglu`'s. `out` may be `residual`, and may be x.
    """
    data, packings = unpacked("experts: ", gate, up, down)
    data += spread("experts: biases", biases, *_MATRICES)
    rest = *spread("experts: routing", routing, "chosen", "weights"), *data, residual, norm
    return _experts.run((x, *rest), (packings, activation, limit, eps), out)


def moe(
    x: A,
    router: Weight,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    k: int,
    normalize: bool = True,
    router_bias: Array | None = None,
    activation: GateActivation = "silu",
    limit: float = 7.0,
    biases: tuple[Array, Array, Array] | None = None,
    shared: tuple[Weight, Weight, Weight, Weight | Array] | None = None,
    residual: Array | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    out: A | None = None,
) -> A:
    """Returns `experts` for the choice that `route` makes, where both read the same normed x.

    `shared=(gate, up, down, vector)` adds one more expert, with no biases, weighted by
    sigmoid(x · vector); `vector` is [K] or [1, K], an array or a Weight.
    """
    require_weight("moe: router", router)
    data, packings = unpacked("moe: ", gate, up, down)
    data += spread("moe: biases", biases, *_MATRICES)
    extra = spread("moe: shared", shared, *_MATRICES, "vector")
    if shared is not None:
        matrices, of_shared = unpacked("moe: the shared ", *shared[:3])
        extra, packings = (*matrices, _as_array(shared[3])), packings + of_shared
    rest = router._data, router_bias, *data, *extra, residual, norm
    options = (router._packing, *packings), k, normalize, activation, limit, eps
    return _moe.run((x, *rest), options, out)

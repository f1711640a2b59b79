"""A mixture of experts."""

from typing import Annotated, NamedTuple

from metalrt._core.sink import outside_capture
from metalrt._op import op
from metalrt._plan.checks import refuse, within
from metalrt._plan.declaration import Floats
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._linear import gpu, kernels
from metalrt.ops._linear.checks import check_input, single
from metalrt.ops._linear.layout import Packed, Packing, Shared
from metalrt.ops._linear.products import embedding
from metalrt.ops._linear.sources import Bytes
from metalrt.ops._linear.weight import Weight, require_weight

_NAMES = tuple(f"moe: {name}" for name in ("router", "gate", "up", "down"))
_NAMES += tuple(f"moe: the shared {name}" for name in ("gate", "up", "down"))


class _SharedArrays(NamedTuple):
    gate: Annotated[Bytes, "the shared gate"] | None
    up: Annotated[Bytes, "the shared up"] | None
    down: Annotated[Bytes, "the shared down"] | None
    vector: Annotated[Floats, "the shared vector"] | None


class _Packings(NamedTuple):
    router: Packing
    gate: Packing
    up: Packing
    down: Packing
    shared: tuple[Packing, ...]


def _parts(*matrices: Packed) -> kernels.FeedForwardParts:
    return kernels.FeedForwardParts(*(matrix.packing.parts[0].struct() for matrix in matrices))


def _check_shared(
    p: Planner, arrays: _SharedArrays, packings: tuple[Packing, ...]
) -> Shared | None:
    gate, up, down, vector = arrays
    if gate is None or up is None or down is None:
        return None
    if vector is None:
        raise TypeError("the shared vector must be an array or a Weight, got None")
    p.match(vector, *(1,) * (vector.ndim == 2), "K")
    return Shared(
        single(p, gate, packings[0], "S", "K"),
        single(p, up, packings[1], "S", "K"),
        single(p, down, packings[2], "K", "S"),
        vector._replace(shape=vector.shape[-1:], byte_strides=vector.byte_strides[-1:]),
    )


@op("moe", results=("y",))
def _moe(
    p: Planner,
    x: Floats,
    router: Bytes,
    gate: Bytes,
    up: Bytes,
    down: Bytes,
    shared: _SharedArrays,
    residual: Floats | None,
    norm: Floats | None,
    *,
    packings: _Packings,
    k: int,
    normalize: bool,
    eps: float,
) -> None:
    check_input(p, x, norm, eps)
    routes = single(p, router, packings.router, "E", "K")
    routed = (
        single(p, gate, packings.gate, "E", "F", "K"),
        single(p, up, packings.up, "E", "F", "K"),
        single(p, down, packings.down, "E", "K", "F"),
    )
    extra = _check_shared(p, shared, packings.shared)
    within("k", k, 1, packings.router.rows)
    p.match(residual, *x.shape[:-1], "K")
    (y,) = p.results((x.shape, x.dtype), over=("x", "residual"))

    x, y = p.dense_rows(p.matrix(x)), p.matrix(y)
    residual = residual and p.matrix(residual)
    if not p.target.is_cpu:
        return gpu.moe(
            p,
            x,
            routes,
            *routed,
            y,
            k=k,
            normalize=normalize,
            shared=extra,
            residual=residual,
            norm=norm,
            eps=eps,
        )
    params = kernels.ExpertsParams(
        x,
        norm,
        extra.vector if extra else None,
        residual,
        y,
        router=packings.router.parts[0].struct(),
        routed=_parts(*routed),
        shared=_parts(*extra[:3]) if extra else _parts(),
        rows=x.shape[0],
        width=x.shape[1],
        k=k,
        normalize=normalize,
        eps=eps,
    )
    kernels.cpu_experts(
        p,
        params,
        router=router,
        gate=gate,
        up=up,
        down=down,
        shared_gate=shared.gate,
        shared_up=shared.up,
        shared_down=shared.down,
    )


def _as_array(vector: Weight | Array) -> Array:
    if not isinstance(vector, Weight):
        return vector
    if vector.shape[:-1] != (1,):
        refuse("moe: the shared vector", "have shape [1, K]", list(vector.shape))
    if vector._vector is None:
        vector._vector = outside_capture(embedding, 0, vector)
    return vector._vector


def moe(
    x: A,
    router: Weight,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    k: int,
    normalize: bool = True,
    shared: tuple[Weight, Weight, Weight, Weight | Array] | None = None,
    residual: Array | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    out: A | None = None,
) -> A:
    """Returns the weighted sum of the k best experts for each row of x [..., K], plus `residual`.

    The weights are the softmax of linear(x, router [E, K]), divided by the sum of the chosen ones
    if `normalize`. Ties go to the lower expert. Expert e gives linear(swiglu(x, gate[e], up[e]),
    down[e]), where `gate` and `up` are [E, F, K] and `down` is [E, K, F]. `shared=(gate, up, down,
    vector)` adds one more, weighted by sigmoid(x · vector); `vector` is [K] or [1, K], an array or
    a Weight. `norm` is as in `linear`. `out` may be `residual`, and may be x.
    """
    if shared is not None and not (isinstance(shared, tuple | list) and len(shared) == 4):
        raise TypeError(f"moe: shared must be (gate, up, down, vector), got {shared!r:.60}")
    weights = (router, gate, up, down, *(shared[:3] if shared else ()))
    for name, weight in zip(_NAMES, weights, strict=False):
        require_weight(name, weight)
    rest: list[object] = [weight._data for weight in weights]
    rest += [_as_array(shared[3])] if shared else [None] * 4
    of_shared = tuple(weight._packing for weight in weights[4:])
    packings = _Packings(router._packing, gate._packing, up._packing, down._packing, of_shared)
    rest += residual, norm
    return _moe.run((x, *rest), (packings, k, normalize, eps), out)

"""Plans an expert layer on a GPU.

A pair is a row of x and one of its k experts. For a few rows each pair reads its own expert. For
many, the pairs are sorted by expert, so that a band of them unpacks each weight once.
"""

from typing import NamedTuple

from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._linear import kernels
from metalrt.ops._linear.gpu_products import (
    Experts,
    Input,
    add_product,
    formats,
    near,
    padded,
    readable,
    readable_input,
)
from metalrt.ops._linear.gpu_schedule import suits_bands
from metalrt.ops._linear.layout import Packed, Shared

_THREADS = 256
_WIDE_THREADS = 32 * kernels.MOE_SIMDS  # for eight experts and the shared one at once
_FEW_ROWS = 16


class _Routing(NamedTuple):
    chosen: Layout  # [M, k]
    shares: Layout  # [M, k + 1]


def _route(
    p: Planner, source: Input, router: Packed, k: int, normalize: bool, vector: Layout | None
) -> _Routing:
    rows, experts = source.x.shape[0], router.packing.rows
    logits = p.scratch((rows, experts), "float32")
    add_product(p, source, router, logits, exact=True)
    chosen, shares = p.scratch((rows, k), "int32"), p.scratch((rows, k + 1), "float32")
    params = kernels.RouteParams(
        source.x,
        source.norm,
        vector and readable(p, vector),
        width=router.packing.width,
        experts=experts,
        k=k,
        normalize=normalize,
        eps=source.eps,
    )
    kernels.moe_route(p, params, rows, _WIDE_THREADS, logits=logits, chosen=chosen, shares=shares)
    return _Routing(chosen, shares)


def _sort(p: Planner, chosen: Layout, experts: int) -> tuple[Experts, Layout]:
    """Groups of rows that have one expert each, and the row that each pair has among them."""
    pairs = chosen.size
    step = 8 if pairs <= 4 * experts else 16 if pairs < 48 * experts else 64
    groups = (pairs + min(pairs, experts) * (step - 1)) // step
    ids, sources = p.scratch((groups,), "int32"), p.scratch((groups * step,), "int32")
    slots = p.scratch((pairs,), "int32")
    params = kernels.SortParams(pairs, chosen.shape[1], experts, step, groups)
    kernels.moe_sort(p, params, 1, 512, chosen=chosen, slots=slots, sources=sources, experts=ids)
    return Experts(ids, step, sources=sources, gathers=True), slots


def _hidden(
    p: Planner, source: Input, gate: Packed, up: Packed, experts: Experts | None = None
) -> Layout:
    rows = experts.ids.size * experts.rows if experts else source.x.shape[0]
    hidden = padded(p, (rows, gate.packing.rows))
    add_product(p, source, gate, hidden, up=up, experts=experts)
    return hidden


def _down(p: Planner, hidden: Layout, down: Packed, experts: Experts | None = None) -> Layout:
    result = p.scratch((hidden.shape[0], down.packing.rows), "float32")
    add_product(p, Input(hidden), down, result, experts=experts)
    return result


def moe(
    p: Planner,
    x: Layout,
    router: Packed,
    gate: Packed,
    up: Packed,
    down: Packed,
    y: Layout,
    *,
    k: int,
    normalize: bool,
    shared: Shared | None,
    residual: Layout | None,
    norm: Layout | None,
    eps: float,
) -> None:
    (rows, width), count = y.shape, router.packing.rows
    source = readable_input(p, x, norm, eps)
    # The shared expert waits for no routing, and so overlaps it.
    shared_hidden = shared and _hidden(p, source, shared.gate, shared.up)
    chosen, shares = _route(p, source, router, k, normalize, shared and shared.vector)
    (part,) = down.packing.parts
    params = kernels.MixParams(
        residual=residual and near(p, residual), y=near(p, y), part=part.struct(), k=k
    )

    parts = (*gate.packing.parts, *up.packing.parts, part)
    if rows > _FEW_ROWS and suits_bands(p.target, parts) and count <= kernels.MOST_SORTED_EXPERTS:
        experts, slots = _sort(p, chosen, count)
        hidden = _hidden(p, source, gate, up, experts)
        params = params._replace(hidden=_down(p, hidden, down, experts._replace(gathers=False)))
        if shared and shared_hidden:
            params = params._replace(shared_hidden=_down(p, shared_hidden, shared.down))
        groups = rows, ceil_div(width, _THREADS)
        kernels.moe_mix(p, params, groups, _THREADS, slots=slots, shares=shares)
        return

    hidden = _hidden(p, source, gate, up, Experts(chosen, repeats=k))
    params = params._replace(hidden=hidden, width=down.packing.width, shared_hidden=shared_hidden)
    downs = [part]
    if shared:
        downs += shared.down.packing.parts
        params = params._replace(
            shared_part=downs[1].struct(), shared_width=shared.down.packing.width
        )
    codes, known = formats(downs, width * down.packing.width)
    kernels.moe_down(
        p,
        params,
        (rows, part.tiles),
        _WIDE_THREADS,
        Set=codes,
        Known=known,
        weight=down.data,
        shared_weight=shared and shared.down.data,
        chosen=chosen,
        shares=shares,
    )

"""Plans an expert layer on a GPU.

A pair is a row of x and one of its k experts. For a few rows each pair reads its own expert. For
many, the pairs are sorted by expert, so that a band of them unpacks each weight once.
"""

from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._linear import gpu_schedule, kernels
from metalrt.ops._linear.checks import near
from metalrt.ops._linear.gpu_products import Experts, add_product, formats, padded
from metalrt.ops._linear.gpu_schedule import suits_bands
from metalrt.ops._linear.layout import FeedForward, Input, Routing

_THREADS = 256
_WIDE_THREADS = 32 * kernels.MOE_SIMDS  # for eight experts and the shared one at once
_FEW_ROWS = 16


def _sort(p: Planner, chosen: Layout, experts: int) -> tuple[Experts, Layout]:
    """Groups of rows that have one expert each, and the row that each pair has among them."""
    pairs = chosen.size
    step = gpu_schedule.expert_rows(pairs, experts)
    groups = (pairs + min(pairs, experts) * (step - 1)) // step
    ids, sources = p.scratch((groups,), "int32"), p.scratch((groups * step,), "int32")
    slots = p.scratch((pairs,), "int32")
    params = kernels.SortParams(pairs, chosen.shape[1], experts, step, groups)
    kernels.moe_sort(p, params, 1, 512, chosen=chosen, slots=slots, sources=sources, experts=ids)
    return Experts(ids, step, sources=sources, gathers=True), slots


def hidden_rows(
    p: Planner, source: Input, network: FeedForward, experts: Experts | None = None
) -> Layout:
    """The results of a network's gated product."""
    rows = experts.ids.size * experts.rows if experts else source.x.shape[0]
    hidden = padded(p, (rows, network.gate.packing.rows))
    add_product(
        p, source, network.gate, hidden, up=network.up, gating=network.gating, experts=experts
    )
    return hidden


def _down(
    p: Planner, hidden: Layout, network: FeedForward, experts: Experts | None = None
) -> Layout:
    result = p.scratch((hidden.shape[0], network.down.packing.rows), "float32")
    add_product(p, Input(hidden), network.down, result, bias=network.down_bias, experts=experts)
    return result


def experts(
    p: Planner,
    source: Input,
    routing: Routing,
    routed: FeedForward,
    shared: tuple[FeedForward, Layout] | None,
    residual: Layout | None,
    y: Layout,
) -> None:
    """Adds up each row's experts. `shared` is the shared one, and its `hidden_rows`."""
    (rows, width), (chosen, shares, shared_shares) = y.shape, routing
    down, k = routed.down.packing, chosen.shape[1]
    (part,), count = down.parts, down.experts
    params = kernels.MixParams(
        residual and near(p, residual), near(p, y), part=part.struct(), experts=count, k=k
    )

    parts = (*routed.gate.packing.parts, *routed.up.packing.parts, part)
    if rows > _FEW_ROWS and suits_bands(p.target, parts) and count <= kernels.MOST_SORTED_EXPERTS:
        groups, slots = _sort(p, chosen, count)
        hidden = hidden_rows(p, source, routed, groups)
        params = params._replace(hidden=_down(p, hidden, routed, groups._replace(gathers=False)))
        if shared:
            params = params._replace(shared_hidden=_down(p, shared[1], shared[0]))
        grid = rows, ceil_div(width, _THREADS)
        return kernels.moe_mix(
            p, params, grid, _THREADS, slots=slots, shares=shares, shared_shares=shared_shares
        )

    hidden = hidden_rows(p, source, routed, Experts(chosen, repeats=k))
    params = params._replace(hidden=hidden, width=down.width, bias=routed.down_bias)
    downs = [part]
    if shared:
        downs += shared[0].down.packing.parts
        params = params._replace(
            shared_hidden=shared[1], shared_part=downs[1].struct(), shared_width=shared[1].shape[1]
        )
    codes, known = formats(downs, width * down.width)
    kernels.moe_down(
        p,
        params,
        (rows, part.tiles),
        _WIDE_THREADS,
        Set=codes,
        Known=known,
        weight=routed.down.data,
        shared_weight=shared[0].down.data if shared else None,
        **routing._asdict(),
    )

"""Plans an expert layer on a GPU.

A pair is a row of x and one of its k experts. For a few rows each pair reads its own expert. For
many, the pairs are sorted by expert, so that a band of them unpacks each weight once.
"""

from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._linear import gpu_schedule, kernels
from metalrt.ops._linear.checks import near
from metalrt.ops._linear.gpu_products import Experts, add_feed_forward, add_product, formats, padded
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


def _hidden_rows(
    p: Planner, source: Input, network: FeedForward, rows: int, experts: Experts | None = None
) -> Layout:
    """The results of a network's gated product."""
    hidden = padded(p, (rows, network.gate.packing.rows))
    add_product(
        p, source, network.gate, hidden, up=network.up, gating=network.gating, experts=experts
    )
    return hidden


def experts(
    p: Planner,
    source: Input,
    routing: Routing,
    routed: FeedForward,
    shared: FeedForward | None,
    residual: Layout | None,
    y: Layout,
) -> None:
    """Adds up each row's experts."""
    (rows, width), (chosen, shares, shared_shares) = y.shape, routing
    down, k = routed.down.packing, chosen.shape[1]
    (part,), count = down.parts, down.experts
    params = kernels.MixParams(
        residual and near(p, residual), near(p, y), part=part.struct(), experts=count, k=k
    )

    parts = (*routed.gate.packing.parts, *routed.up.packing.parts, part)
    if rows > _FEW_ROWS and suits_bands(p.target, parts) and count <= kernels.MOST_SORTED_EXPERTS:
        groups, slots = _sort(p, chosen, count)
        results = p.scratch((groups.ids.size * groups.rows, width), "float32")
        add_feed_forward(p, source, routed, results, experts=groups)
        params = params._replace(hidden=results)
        if shared:
            results = p.scratch(y.shape, "float32")
            add_feed_forward(p, source, shared, results)
            params = params._replace(shared_hidden=results)
        grid = rows, ceil_div(width, _THREADS)
        return kernels.moe_mix(
            p, params, grid, _THREADS, slots=slots, shares=shares, shared_shares=shared_shares
        )

    downs, shared_hidden = [part, *(shared.down.packing.parts if shared else ())], None
    # A shared expert of the others' size is one more pair, which saves a dispatch.
    joins = shared is not None and shared.down.packing.width == down.width and not routed.down_bias
    if shared and not joins:
        shared_hidden = _hidden_rows(p, source, shared, rows)
    pairs = Experts(chosen, repeats=k + joins, shared=shared if joins else None)
    hidden = _hidden_rows(p, source, routed, rows * pairs.repeats, pairs)
    hidden = hidden.split(0, rows, pairs.repeats)
    params = params._replace(hidden=hidden, width=down.width, bias=routed.down_bias)
    if shared:
        params = params._replace(
            shared_hidden=shared_hidden or hidden.narrow(1, k, 1),
            shared_part=downs[1].struct(),
            shared_width=shared.down.packing.width,
        )
    simds = rows * part.tiles * kernels.MOE_SIMDS / p.target.cores
    codes, known = formats(downs, width * down.width)
    kernels.moe_down(
        p,
        params,
        (rows, part.tiles),
        _WIDE_THREADS,
        Set=codes,
        Known=known,
        Ahead=gpu_schedule.fetches_ahead(p.target, downs, simds),
        weight=routed.down.data,
        shared_weight=shared.down.data if shared else None,
        **routing._asdict(),
    )

"""Plans the products on a GPU, whether of `linear`, of an MLP or of an expert layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from metalrt._dtypes import CODES
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._elementwise.op import ACTIVATIONS
from metalrt.ops._linear import gpu_schedule, kernels
from metalrt.ops._linear.checks import near
from metalrt.ops._linear.gpu_schedule import Schedule, suits_bands
from metalrt.ops._linear.layout import FeedForward, Input, Packed, Part

_BAND_THREADS = 256
_OWN_KERNEL_WEIGHTS = 1 << 17  # a smaller matrix would not repay a kernel built for its format


class Experts(NamedTuple):
    """Each `rows` rows of the result have one expert, which `ids` names."""

    ids: Layout
    rows: int = 1
    repeats: int = 1  # single rows: so many in turn read the same row of x
    sources: Layout | None = None  # bands: the row of x that each row reads, or -1 for none
    gathers: bool = False  # if not, a row that reads any reads its own
    shared: FeedForward | None = None  # single rows: the last of each `repeats` takes this one


def padded(p: Planner, shape: tuple[int, ...], dtype: str = "float32") -> Layout:
    """Scratch rows that can be read eight elements at a time."""
    *leading, width = shape
    return p.scratch((*leading, ceil_div(width, 8) * 8), dtype).narrow(len(leading), 0, width)


def readable(p: Planner, array: Layout) -> Layout:
    if array.aligned and array.shape[-1] % 8 == 0:
        return near(p, array)
    copy = padded(p, array.shape, array.dtype)
    p.copy(array, copy)
    return copy


def readable_input(p: Planner, source: Input) -> Input:
    """The rows and their norm as the kernels read them (params_gpu.h)."""
    return Input(readable(p, source.x), source.norm and readable(p, source.norm), source.eps)


def formats(parts: Sequence[Part], weights: int, *arrays: Layout | None) -> tuple[int, int]:
    """The `Set` and `Known` of unpack.h, for a kernel that also reads these activations."""
    known: dict[int, int] = {}
    for codes, affine, subs, shift, dtype in (part.layout for part in parts):
        bits = 1 | affine << 1 | subs << 2 | shift << 4 | CODES[dtype] << 6
        known[codes] = bits if known.get(codes, bits) == bits else 0
    # The last byte says that activations are float32.
    own = weights >= _OWN_KERNEL_WEIGHTS and all(a.dtype == "float32" for a in arrays if a)
    fields = sum(bits << 8 * codes for codes, bits in known.items() if codes < kernels.CODES_ODD)
    return sum(1 << codes for codes in known), (fields | 1 << 8 * kernels.CODES_ODD) * own


def _empty_bands(p: Planner, rows: int, width: int, plan: Schedule) -> Layout:
    shape = ceil_div(rows, plan.rows) * plan.rows, ceil_div(width, kernels.STEP) * kernels.STEP
    return p.scratch(shape, "bfloat16")


def _bands(p: Planner, source: Input, rows: int, plan: Schedule, experts: Experts | None) -> Layout:
    width = source.x.shape[1]
    bands = _empty_bands(p, rows, width, plan)
    params = kernels.BandParams(
        source.x,
        source.norm,
        rows=rows,
        width=width,
        bands=plan.bands,
        indexed=experts is not None,
        gathers=experts is not None and experts.gathers,
        eps=source.eps,
    )
    groups = bands.shape[0], ceil_div(bands.shape[1], 8 * _BAND_THREADS)
    sources = experts and experts.sources
    floats = width % 8 == 0 and all(x.dtype == "float32" for x in (source.x, source.norm) if x)
    kernels.make_bands(
        p, params, groups, _BAND_THREADS, Floats=floats, sources=sources, bands=bands
    )
    return bands


def _in_units(parts: Sequence[Part], span: int) -> tuple[list[Part], int]:
    """The parts with `first_tile` counting units of `span` tiles, and the number of units."""
    counted, units = [], 0
    for part in parts:
        counted.append(part._replace(first_tile=units))
        units += ceil_div(part.tiles, span)
    return counted, units


def _schedule(
    p: Planner, rows: int, experts: Experts | None, *weights: Packed | None, exact: bool = False
) -> Schedule:
    """For one matrix, or for a gate and its `up`."""
    packings = [weight.packing for weight in weights if weight]
    parts, width = [part for packing in packings for part in packing.parts], packings[0].width
    suits = not exact and suits_bands(p.target, parts)
    step = experts.rows if experts else gpu_schedule.group_rows(p.target, rows, parts, width, suits)
    gated = len(packings) > 1
    return gpu_schedule.schedule(p.target, step, ceil_div(rows, step), parts, width, gated)


def _finishing(params: kernels.ProductParams, plan: Schedule, parts: Sequence[Part]) -> int:
    """The quickest epilogue of gemm that can take this product."""
    arrays = params.residual, None if params.y_bands else params.y
    floats = all(x.dtype == "float32" and x.aligned for x in arrays if x)
    more = params.bias or params.gating.gate_bias or any(part.rows % 2 for part in parts)
    if plan.splits > 1 or more or not floats:
        return kernels.THROUGH_MEMORY
    if not params.gated:
        return kernels.DIRECT
    alike = plan.span == 2 and parts[0].layout == parts[1].layout
    clamped = params.gating.activation == ACTIVATIONS["clamped_silu"]
    return kernels.DIRECT_GATED if alike and not clamped else kernels.THROUGH_MEMORY


def add_product(
    p: Planner,
    source: Input,
    weight: Packed,
    y: Layout,
    *,
    up: Packed | None = None,
    gating: kernels.Gating | None = None,
    bias: Layout | None = None,
    residual: Layout | None = None,
    experts: Experts | None = None,
    exact: bool = False,
    bands: Layout | None = None,
    y_bands: int = 0,
) -> None:
    """y = x weight^T + bias + residual, or with `up`, the gated product.

    With `exact`, nothing is rounded to 16 bits. `bands` are those of x, if they are made already.
    ProductParams explains `y_bands`.
    """
    rows, width, gated = y.shape[0], weight.packing.width, up is not None
    parts, ups = weight.packing.parts, up.packing.parts if up else ()
    weights = sum(part.tiles for part in (*parts, *ups)) * kernels.TILE_ROWS * width
    plan = _schedule(p, rows, experts, weight, up, exact=exact)
    plain = not gating or (gating.activation == ACTIVATIONS["silu"] and not gating.gate_bias)
    if plan.bands and not bands:
        bands = _bands(p, source, rows, plan, experts)
    common = kernels.ProductParams(
        rows=rows,
        width=width,
        splits=plan.splits,
        gated=gated,
        experts=weight.packing.experts if experts else 0,
        gating=gating or kernels.Gating(),
        repeats=experts.repeats if experts else 1,
        y_bands=y_bands,
        bias=bias and near(p, p.matrix(bias)),
        residual=residual and near(p, residual),
        y=near(p, y),
    )
    arrays = {"weight": weight.data, "up": up and up.data, "ids": experts and experts.ids}
    shared = experts.shared if experts else None
    if shared:
        ups += shared.gate.packing.parts + shared.up.packing.parts
    launch: Callable[..., None]
    span = plan.span
    if bands:
        finish = _finishing(common, plan, (*parts, *ups))
        if finish == kernels.DIRECT_GATED:
            common, span = common._replace(gated=False), 1
        launch = partial(kernels.gemm, Span=plan.span, Bands=plan.bands, Finish=finish, bands=bands)
    else:
        common = common._replace(x=source.x, norm=source.norm, eps=source.eps)
        launch = partial(
            kernels.gemv,
            Rows=plan.rows,
            Early=plan.early,
            Ahead=plan.ahead and not source.norm,
            Shared=shared is not None,
            shared_gate=shared and shared.gate.data,
            shared_up=shared and shared.up.data,
        )
    for first in range(0, len(parts), kernels.MAX_PARTS):
        some, units = _in_units(parts[first : first + kernels.MAX_PARTS], span)
        structs = [part.struct() for part in (*some, *ups)]
        structs += [kernels.WeightPart()] * (kernels.MAX_PARTS - len(structs))
        params = common._replace(units=units, part_count=len(some), parts=tuple(structs))
        simds = units * plan.splits << params.gated
        groups = ceil_div(rows, plan.rows), ceil_div(32 * simds, plan.threads)
        codes, known = formats((*some, *ups), weights, params.x, params.norm)
        launch(p, params, groups, plan.threads, Set=codes, Known=known, Plain=plain, **arrays)


def add_feed_forward(
    p: Planner,
    source: Input,
    network: FeedForward,
    y: Layout,
    residual: Layout | None = None,
    experts: Experts | None = None,
) -> None:
    """The gated product and then `down`. Where it can, the first writes the second's bands."""
    (gate, up, down, gating, bias), rows = network, y.shape[0]
    width, bands, y_bands = down.packing.width, None, 0
    first, second = _schedule(p, rows, experts, gate, up), _schedule(p, rows, experts, down)
    if first.bands and second.bands and width % kernels.STEP == 0:  # else padding must be zeroed
        bands, y_bands = _empty_bands(p, rows, width, second), second.bands
    hidden = bands.narrow(0, 0, rows) if bands else padded(p, (rows, width))
    add_product(p, source, gate, hidden, up=up, gating=gating, experts=experts, y_bands=y_bands)
    own = experts and experts._replace(gathers=False)
    add_product(p, Input(hidden), down, y, bias=bias, residual=residual, experts=own, bands=bands)

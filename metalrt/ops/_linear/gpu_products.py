"""Plans one product on a GPU, whether of `linear`, of `swiglu` or of an expert layer."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from metalrt._dtypes import CODES
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._elementwise.op import ACTIVATIONS
from metalrt.ops._linear import gpu_schedule, kernels
from metalrt.ops._linear.checks import near
from metalrt.ops._linear.gpu_schedule import Schedule, suits_bands
from metalrt.ops._linear.layout import Input, Packed, Part

_BAND_THREADS = 256
_OWN_KERNEL_WEIGHTS = 1 << 17  # a smaller matrix would not repay a kernel built for its format


class Experts(NamedTuple):
    """Each `rows` rows of the result have one expert, which `ids` names."""

    ids: Layout
    rows: int = 1
    repeats: int = 1  # single rows: so many in turn read the same row of x
    sources: Layout | None = None  # bands: the row of x that each row reads, or -1 for none
    gathers: bool = False  # if not, a row that reads any reads its own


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


def _bands(p: Planner, source: Input, rows: int, plan: Schedule, experts: Experts | None) -> Layout:
    width = source.x.shape[1]
    shape = ceil_div(rows, plan.rows) * plan.rows, ceil_div(width, kernels.STEP) * kernels.STEP
    bands = p.scratch(shape, "bfloat16")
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
    groups = shape[0], ceil_div(shape[1], 8 * _BAND_THREADS)
    sources = experts and experts.sources
    kernels.make_bands(p, params, groups, _BAND_THREADS, sources=sources, bands=bands)
    return bands


def _in_units(parts: Sequence[Part], span: int) -> tuple[list[Part], int]:
    """The parts with `first_tile` counting units of `span` tiles, and the number of units."""
    counted, units = [], 0
    for part in parts:
        counted.append(part._replace(first_tile=units))
        units += ceil_div(part.tiles, span)
    return counted, units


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
) -> None:
    """y = x weight^T + bias + residual, or with `up`, the gated product.

    With `exact`, nothing is rounded to 16 bits.
    """
    rows, width, gated = y.shape[0], weight.packing.width, up is not None
    parts, ups = weight.packing.parts, up.packing.parts if up else ()
    both = (*parts, *ups)
    suits = not exact and suits_bands(p.target, both)
    step = experts.rows if experts else gpu_schedule.group_rows(p.target, rows, both, width, suits)
    row_groups, weights = (
        ceil_div(rows, step),
        sum(part.tiles for part in both) * kernels.TILE_ROWS * width,
    )
    plan = gpu_schedule.schedule(p.target, step, row_groups, both, width, gated)
    plain = not gating or (gating.activation == ACTIVATIONS["silu"] and not gating.gate_bias)
    bands = _bands(p, source, rows, plan, experts) if plan.bands else None
    common = kernels.ProductParams(
        rows=rows,
        width=width,
        splits=plan.splits,
        gated=gated,
        experts=weight.packing.experts if experts else 0,
        gating=gating or kernels.Gating(),
        repeats=experts.repeats if experts else 1,
        bias=bias and near(p, p.matrix(bias)),
        residual=residual and near(p, residual),
        y=near(p, y),
    )
    if not bands:
        common = common._replace(x=source.x, norm=source.norm, eps=source.eps)
    arrays = {"weight": weight.data, "up": up and up.data, "ids": experts and experts.ids}
    for first in range(0, len(parts), kernels.MAX_PARTS):
        some, units = _in_units(parts[first : first + kernels.MAX_PARTS], plan.span)
        structs = [part.struct() for part in (*some, *ups)]
        structs += [kernels.WeightPart()] * (kernels.MAX_PARTS - len(structs))
        params = common._replace(units=units, part_count=len(some), parts=tuple(structs))
        groups = row_groups, ceil_div(32 * units * plan.splits << gated, plan.threads)
        codes, known = formats((*some, *ups), weights, params.x, params.norm)
        launch = (
            partial(kernels.gemm, Span=plan.span, Bands=plan.bands, bands=bands)
            if bands
            else partial(kernels.gemv, Rows=step, Early=plan.early)
        )
        launch(p, params, groups, plan.threads, Set=codes, Known=known, Plain=plain, **arrays)

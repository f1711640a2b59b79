"""Launches the kernels that cut sequences into runs of tokens: the conv, and the layer's last."""

import math

from metalrt._plan.layout import Layout, ceil_div, given
from metalrt._plan.planner import Planner
from metalrt.ops._gdn import kernels, variants
from metalrt.ops._gdn.kernels import ConvParams, LayerParams
from metalrt.ops._gdn.variants import ANY_FLOAT, THREADS
from metalrt.ops._shared.kernels import BatchParams

_NORM_RUN = 8
# For each kernel: a threadgroup's channels, its shortest and longest run, and the threadgroups that
# a core takes at once.
_CONVS = {
    kernels.conv_rows: (4 * THREADS, kernels.AHEAD, 64, 4),
    kernels.conv_tiles: (kernels.SIDE, kernels.SIDE, 256, 8),
}


def _cut(batch: BatchParams, tokens: int, outputs: int) -> tuple[kernels.TokenRuns, int]:
    """Runs of at least this many tokens, and the grid's length along x.

    Without outputs, each sequence gets just its leading run.
    """
    shift = (tokens - 1).bit_length()
    each = max(ceil_div(batch.max_tokens, 1 << shift), 1) if outputs else 1
    as_needed = (batch.tokens >> shift) + batch.sequences
    if batch.offsets and as_needed < each * batch.sequences:
        return kernels.TokenRuns(shift, per_sequence=0), as_needed
    return kernels.TokenRuns(shift, per_sequence=each), each * batch.sequences


def add_conv(p: Planner, conv: ConvParams, only_from: int = 0) -> None:
    """ConvRunParams explains `only_from`."""
    x = given(conv.x)
    y = conv.y or x
    kind = variants.conv_type(conv) if variants.holds_vectors(y, 2, 4) else ANY_FLOAT
    kernel = kernels.conv_rows
    long = conv.outputs and conv.batch.max_tokens > kernels.SIDE // 2
    if kind == ANY_FLOAT and long and conv.width <= kernels.TAPS:
        kernel, kind = kernels.conv_tiles, x.dtype.upper()
    channels, shortest, longest, resident = _CONVS[kernel]
    blocks = ceil_div(conv.channels, channels)
    # Long runs load the taps less often, but there must be enough to fill the GPU.
    share = x.shape[0] * x.shape[1] * blocks // (resident * p.target.cores)
    runs, count = _cut(conv.batch, max(min(share, longest), shortest, conv.width - 1), conv.outputs)
    forms = variants.state_form(conv.state), variants.state_form(conv.state_out)
    kernel(
        p,
        kernels.ConvRunParams(runs, only_from, *forms, conv),
        (count, blocks),
        THREADS,
        Type=kind,
        Out=ANY_FLOAT if kind == ANY_FLOAT else y.dtype.upper(),
        Silu=bool(conv.silu),
        advanced=None if only_from else conv.state_out,
    )


def add_finish(
    p: Planner, layer: LayerParams, conv: ConvParams, stepped: Layout | None, chunked: Layout | None
) -> None:
    batch, kind, norm_groups = (
        layer.batch,
        variants.finish_type(layer, conv),
        variants.norm_groups(layer),
    )
    busy = math.prod(given(layer.z).shape[:2]) * norm_groups > _NORM_RUN * p.target.cores
    tokens = _NORM_RUN if busy and batch.max_tokens > 1 and kind != ANY_FLOAT else 1
    runs, count = _cut(batch, tokens, layer.outputs)
    params = kernels.LayerFinishParams(
        norm_groups=norm_groups,
        spread_shift=(count // max(batch.sequences, 1) or 1).bit_length() - 1,
        runs=runs,
        value_heads=layer.value_heads,
        value_dim=layer.value_dim,
        chunked_from=layer.chunked_from,
        state_form=variants.state_form(conv.state_out),
        sigmoid_gate=layer.sigmoid_gate,
        eps=layer.eps,
        inverse_dim=1 / layer.value_dim,
        conv=conv,
        z=layer.z,
        y=layer.y,
        norm=layer.norm,
    )
    grid = (count, norm_groups + ceil_div(layer.channels, THREADS << params.spread_shift))
    kernels.gdn_finish(
        p, params, grid, THREADS, Type=kind, Tokens=tokens, stepped=stepped, chunked=chunked
    )

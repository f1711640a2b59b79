"""Plans the causal convolution on a GPU."""

from collections.abc import Mapping
from typing import Any

from metalrt._plan.planner import Planner, ceil_div
from metalrt.ops._gdn.decode_plan import try_conv_decode
from metalrt.ops._gdn.tuned import (
    ANY_FLOAT,
    TAPS,
    has_usual_filters,
    holds_vectors,
    state_form,
    tuned_conv_type,
)

_THREADS = 128
_TILE_SIDE = 32
_AHEAD = 8
# For each kernel: a threadgroup's channels, its shortest and longest run, and the threadgroups that
# a core takes at once.
_KERNELS = {
    "conv_rows": (4 * _THREADS, _AHEAD, 64, 4),
    "conv_lanes": (2 * _THREADS, _AHEAD, 128, 4),
    "conv_tiles": (_TILE_SIDE, _TILE_SIDE, 256, 8),
}


def cut_into_runs(batch: Mapping[str, Any], tokens: int) -> tuple[dict[str, int], int]:
    """TokenRuns for runs of at least this many tokens, and the grid's length along x."""
    shift = (tokens - 1).bit_length()
    each = max(ceil_div(batch["max_tokens"], 1 << shift), 1)
    as_needed = (batch["tokens"] >> shift) + batch["sequences"]
    if batch["offsets_step"] >= 0 and as_needed < each * batch["sequences"]:
        return {"shift": shift, "per_sequence": 0}, as_needed
    return {"shift": shift, "per_sequence": each}, each * batch["sequences"]


def plan_conv(planner: Planner, conv: Mapping[str, Any], only_from: int = 0) -> None:
    """`conv` holds ConvParams and its arrays. ConvRunParams explains `only_from`."""
    x, y, batch = conv["x"], conv["y"], conv["batch"]
    if y is None:
        y, batch = x, {**batch, "max_tokens": 0}  # each sequence gets just its leading run
    fields = {**conv, "conv": conv, "only_from": only_from}
    fields.update(
        state_form=state_form(conv["state"]), state_out_form=state_form(conv["state_out"])
    )
    if only_from:
        fields["state_out"] = None

    token_major = x.unit_stride(2) and y.unit_stride(2)
    if token_major and has_usual_filters(conv) and try_conv_decode(planner, conv):
        return
    kind = tuned_conv_type(conv) if holds_vectors(y, 2, 4) else ANY_FLOAT
    kernel = "conv_rows"
    if kind == ANY_FLOAT and batch["max_tokens"] > _TILE_SIDE // 2 and conv["width"] <= TAPS:
        kernel = "conv_lanes" if token_major else "conv_tiles"
        kind = x.dtype.upper()
    channels, shortest, longest, resident = _KERNELS[kernel]
    blocks = ceil_div(conv["channels"], channels)
    # Long runs load the taps less often, but there must be enough to fill the GPU.
    share = x.shape[0] * x.shape[1] * blocks // (resident * planner.target.cores)
    tokens = max(min(share, longest), shortest, conv["width"] - 1)
    fields["runs"], runs = cut_into_runs(batch, tokens)
    out = ANY_FLOAT if kind == ANY_FLOAT else y.dtype.upper()
    planner.dispatch(
        kernel,
        fields,
        (runs, blocks),
        _THREADS,
        Type=kind,
        Out=out,
        Silu=bool(conv["silu"]),
    )

"""Plans the causal convolution on a GPU."""

from collections.abc import Mapping
from typing import Any

from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor

_THREADS = 128
_TAPS = 4
_TILE_SIDE = 32
_AHEAD = 8
_LONGEST_RUN = 32


def cut_into_runs(batch: Mapping[str, Any], tokens: int) -> tuple[dict[str, int], int]:
    """TokenRuns for runs of at least this many tokens, and the grid's length along x."""
    shift = (tokens - 1).bit_length()
    each = max(ceil_div(batch["max_tokens"], 1 << shift), 1)
    as_needed = (batch["tokens"] >> shift) + batch["sequences"]
    if batch["offsets_step"] >= 0 and as_needed < each * batch["sequences"]:
        return {"shift": shift, "per_sequence": 0}, as_needed
    return {"shift": shift, "per_sequence": each}, each * batch["sequences"]


def holds_vectors(tensor: Tensor | None, axis: int, count: int) -> bool:
    """Whether an axis can be read `count` elements at a time, by aligned loads."""
    if tensor is None:
        return True
    starts = tensor.narrow(axis, 0, 1).alignment
    whole = tensor.shape[axis] % count == 0
    return tensor.unit_stride(axis) and whole and starts >= count * tensor.itemsize


def plan_conv(planner: Planner, conv: Mapping[str, Any], only_from: int = 0) -> None:
    """`conv` holds ConvParams and its arrays. ConvRunParams explains `only_from`."""
    x, y, weight, batch = conv["x"], conv["y"], conv["weight"], conv["batch"]
    if y is None:
        batch = {**batch, "max_tokens": 0}  # so each sequence gets just its leading run
    packed = weight.dtype == x.dtype and weight.contiguous and holds_vectors(weight, 1, _TAPS)
    fields = {**conv, "conv": conv, "only_from": only_from, "packed_taps": packed}
    if only_from:
        fields["state_out"] = None

    if conv["width"] <= _TAPS and holds_vectors(x, 2, 4) and holds_vectors(y, 2, 4):
        blocks = ceil_div(conv["channels"], 4 * _THREADS)
        # Long runs load the taps less often, but there must be enough to fill the GPU.
        share = x.shape[0] * x.shape[1] * blocks // (8 * planner.target.cores)
        fields["runs"], runs = cut_into_runs(batch, min(max(share, _AHEAD), _LONGEST_RUN))
        types = {"T": x.dtype, "Out": (x if y is None else y).dtype}
        planner.dispatch("conv_rows", fields, (runs, blocks), _THREADS, Ahead=_AHEAD, **types)
    else:
        fields["runs"], runs = cut_into_runs(batch, max(_TILE_SIDE, conv["width"] - 1))
        blocks = ceil_div(conv["channels"], _TILE_SIDE)
        planner.dispatch("conv_tiles", fields, (runs, blocks), _THREADS)

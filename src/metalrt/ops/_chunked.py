"""Plans the block form of the gated delta rule, which shaders/delta_chunks.h describes."""

from collections.abc import Mapping
from typing import Any

from metalrt._dtypes import SIZES
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor

_CHUNK = 32
_CHUNK_VECTORS = 4
_TILE = 16
_WIDTHS = (64, 128, 256)  # keys are padded with zeros to one of these
_PANEL_BYTES = 256  # of each key, in threadgroup memory at once
_PREPARE_THREADS = 128
_SCAN_THREADS = 128
_NEVER = 2**31 - 1


def _factor_type(fields: Mapping[str, Any]) -> str:
    """float16 inputs get bfloat16 operands too: the state and the deltas can leave their range."""
    return "float32" if fields["operands"] == "float32" else "bfloat16"


def chunked_from(target: Target, fields: Mapping[str, Any]) -> int:
    """The length from which the block form is faster than stepping through a sequence."""
    if not target.has_matrix:
        return _NEVER
    return 64 if _factor_type(fields) == "float32" else 32


def _lay_out_records(fields: Mapping[str, Any]) -> tuple[int, int, int]:
    """How many records the call can need, then `spare` and `spacing` of DeltaChunkParams."""
    batch = fields["batch"]
    # A sequence's last chunk may be partial, and so may the last of its kept tokens.
    partial = 2 if fields["keep"] is not None and fields["outputs"] else 1
    if fields["offsets"] is None:
        per_row = ceil_div(batch["max_tokens"], _CHUNK) + partial - 1
        return batch["sequences"] * per_row, per_row, 0
    # A prefill among many decode steps sets nothing aside for those, as they are not chunked.
    most_chunked = batch["tokens"] // fields["chunked_from"]
    spacing = fields["chunked_from"] if most_chunked < batch["sequences"] else 0
    records = batch["tokens"] // _CHUNK + partial * min(most_chunked, batch["sequences"])
    return records, partial, spacing


def _holds_pairs(tensor: Tensor | None) -> bool:
    """Whether each row starts on a boundary of two elements."""
    return tensor is None or tensor.narrow(3, 0, 1).alignment >= 2 * tensor.itemsize


def plan_chunked(planner: Planner, fields: Mapping[str, Any]) -> None:
    """Writes the outputs and states of the sequences of at least `chunked_from` tokens.

    `fields` holds DeltaRuleParams and its arrays, and as `operands` the dtype to which matrix
    operands may be rounded. Everything else that the op writes is left to the caller.
    """
    if fields["batch"]["max_tokens"] < fields["chunked_from"]:
        return
    target = planner.target
    factor = _factor_type(fields)
    width = next(width for width in _WIDTHS if width >= fields["key_dim"])
    key_heads, value_heads = fields["key_heads"], fields["value_heads"]
    records, spare, spacing = _lay_out_records(fields)
    mix_rows = (2 if factor == "float32" else 3) * _CHUNK
    fields = {
        **fields,
        "rule": fields,
        "spare": spare,
        "spacing": spacing,
        "paired": _holds_pairs(fields["v"]) and _holds_pairs(fields["o"]),
        "panels": planner.scratch((records, key_heads, 2 * _CHUNK * width), factor),
        "mixes": planner.scratch((records, value_heads, mix_rows * _CHUNK), factor),
        "vectors": planner.scratch((records, value_heads, _CHUNK_VECTORS * _CHUNK), "float32"),
    }
    shape: dict[str, str | int] = {"Factor": factor, "Width": width, "Matrix": target.has_matrix}
    planner.dispatch("delta_prepare", fields, (records, key_heads), _PREPARE_THREADS, **shape)

    slices = ceil_div(fields["value_dim"], _TILE * _SCAN_THREADS // 32)
    # Fetching ahead takes 60 registers, which Apple GPUs and wide keys cannot spare.
    ahead = target.kind == "cuda" and width * SIZES[factor] <= _PANEL_BYTES
    planner.dispatch(
        "delta_scan",
        fields,
        (fields["batch"]["sequences"], value_heads, slices),
        _SCAN_THREADS,
        T=fields["v"].dtype,
        Threads=_SCAN_THREADS,
        Ahead=ahead,
        **shape,
    )

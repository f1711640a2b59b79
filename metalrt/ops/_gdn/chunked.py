"""Plans the block form of the gated delta rule, which shaders/gdn/delta_chunks.h describes."""

import math
from collections.abc import Mapping
from typing import Any

from metalrt._dtypes import SIZES
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor
from metalrt.ops._shared.sequences import NEVER

_CHUNK = 32
_CHUNK_VECTORS = 4
_TILE = 16
_WIDTHS = (64, 128, 256)  # keys are padded with zeros to one of these
_PANEL_BYTES = 256  # of each key, in threadgroup memory at once
_THREADS = 128


def _factor_type(fields: Mapping[str, Any]) -> str:
    """The state and the deltas can leave float16's range, and bfloat16 lacks its precision."""
    return "bfloat16" if fields["operands"] == "bfloat16" else "float32"


def _scan_groups(fields: Mapping[str, Any]) -> tuple[int, int, int]:
    slices = ceil_div(fields["value_dim"], _TILE * _THREADS // 32)
    return fields["batch"]["sequences"], fields["value_heads"], slices


def chunked_from(target: Target, fields: Mapping[str, Any]) -> int:
    """The length from which the block form is faster than stepping through a sequence."""
    if not target.has_matrix:
        return NEVER
    if target.kind == "metal":
        return _CHUNK  # not measured: from here on, it does less arithmetic
    if _factor_type(fields) != "float32":
        return 20
    # Each float32 product is six on the tensor cores, which pays only when most of them are busy.
    return 2 * _CHUNK if 3 * math.prod(_scan_groups(fields)) >= 2 * target.cores else NEVER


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


def _chunk_fits_int32(tensor: Tensor) -> bool:
    return tensor.strides[1] * _CHUNK < 2**31


def _holds_pairs(tensor: Tensor | None) -> bool:
    """Whether the scan can access two adjacent elements at a time."""
    if tensor is None:
        return True
    aligned = tensor.narrow(3, 0, 1).alignment >= 2 * tensor.itemsize
    return aligned and tensor.shape[3] % 2 == 0 and _chunk_fits_int32(tensor)


def _key_fields(planner: Planner, q: Tensor, k: Tensor, factor: str) -> dict[str, Any]:
    """Where the scan finds q and k as matrix operands: in place, or else in padded copies."""
    per_unit = 16 // SIZES[factor]
    *rows, key_dim = k.shape
    usable = all(x.dtype == factor and x.aligned and _chunk_fits_int32(x) for x in (q, k))
    if usable and key_dim % per_unit == 0:
        return {"converts": False, "queries": q, "keys": k, "q_copy": None, "k_copy": None}
    shape = (*rows, ceil_div(key_dim, per_unit) * per_unit)
    q, k = planner.scratch(shape, factor), planner.scratch(shape, factor)
    return {"converts": True, "queries": q, "keys": k, "q_copy": q, "k_copy": k}


def _scan_schedule(target: Target, factor: str, width: int) -> dict[str, int]:
    """How many of the state's tiles the scan unrolls, and whether it fetches a chunk ahead."""
    panel = min(width, _PANEL_BYTES // SIZES[factor])
    # Products that take many instructions would overflow the instruction cache if all unrolled.
    brief = target.has_matrix and (target.kind == "metal" or factor != "float32")
    # Fetching ahead takes 60 registers, which Apple GPUs and the widest keys cannot spare.
    ahead = target.kind == "cuda" and panel == width
    return {"Step": panel // _TILE if brief else 2, "Ahead": ahead}


def plan_chunked(planner: Planner, fields: Mapping[str, Any]) -> None:
    """Writes the outputs and states of the sequences of at least `chunked_from` tokens.

    `fields` holds DeltaRuleParams and its arrays, and as `operands` the dtype to which matrix
    operands may be rounded. Everything else that the op writes is left to the caller.
    """
    target = planner.target
    factor = _factor_type(fields)
    width = next(width for width in _WIDTHS if width >= fields["key_dim"])
    key_heads, value_heads = fields["key_heads"], fields["value_heads"]
    records, spare, spacing = _lay_out_records(fields)
    mix_rows = (2 if factor == "float32" else 3) * _CHUNK
    fields = {
        **fields,
        **_key_fields(planner, fields["q"], fields["k"], factor),
        "rule": fields,
        "spare": spare,
        "spacing": spacing,
        "mixes": planner.scratch((records, value_heads, mix_rows * _CHUNK), factor),
        "vectors": planner.scratch((records, value_heads, _CHUNK_VECTORS * _CHUNK), "float32"),
    }
    template: dict[str, str | int] = {"Factor": factor, "Width": width, "Matrix": target.has_matrix}
    planner.dispatch("delta_prepare", fields, (records, key_heads), _THREADS, **template)

    template.update(_scan_schedule(target, factor, width), T=fields["v"].dtype)
    template["Paired"] = _holds_pairs(fields["v"]) and _holds_pairs(fields["o"])
    planner.dispatch("delta_scan", fields, _scan_groups(fields), _THREADS, **template)

"""Launches the block form of the gated delta rule, which shaders/gdn/delta_chunks.h describes.

`factor` is the dtype of q, k and v, to which matrix operands may be rounded.
"""

import math

from metalrt._dtypes import SIZES
from metalrt._plan.layout import Layout, ceil_div, given
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner
from metalrt.ops._gdn import kernels, variants
from metalrt.ops._gdn.kernels import DeltaRuleParams
from metalrt.ops._gdn.passes import Scratch
from metalrt.ops._shared.sequences import INT32_MAX

_CHUNK, _THREADS = kernels.CHUNK, kernels.CHUNK_THREADS
_PANEL_BYTES = 256  # of each key, in threadgroup memory at once
_HELD_KEYS = 64  # the rows of the state that a SIMD group can hold in 128 registers a thread


def _scan_groups(rule: DeltaRuleParams, parts: int = 1) -> tuple[int, int, int]:
    slices = ceil_div(rule.value_dim, kernels.TILE * _THREADS // 32 // parts)
    return rule.batch.sequences, rule.value_heads, slices


def pays_from(target: Target, rule: DeltaRuleParams, factor: str) -> int:
    """The length from which the block form is faster than stepping through a sequence."""
    if not target.tensor_cores:
        # Not measured. On Apple's GPUs a stepping kernel laid out like ours gained as much as a
        # chunked one or more (mlx#4020, mlx#4409, mlx-lm#1559).
        return INT32_MAX
    if factor != "float32":
        return 20
    # Each float32 product is six on the tensor cores, which pays only when most of them are busy.
    return 2 * _CHUNK if 3 * math.prod(_scan_groups(rule)) >= 2 * target.cores else INT32_MAX


def _lay_out_records(rule: DeltaRuleParams) -> tuple[int, int, int]:
    """How many records the call can need, then `spare` and `spacing` of DeltaChunkParams."""
    batch = rule.batch
    # A sequence's last chunk may be partial, and so may the last of its kept tokens.
    partial = 2 if batch.keep and rule.outputs else 1
    if batch.offsets is None:
        per_row = ceil_div(batch.max_tokens, _CHUNK) + partial - 1
        return batch.sequences * per_row, per_row, 0
    # A prefill among many decode steps sets nothing aside for those, as they are not chunked.
    most_chunked = batch.tokens // rule.chunked_from
    spacing = rule.chunked_from if most_chunked < batch.sequences else 0
    records = batch.tokens // _CHUNK + partial * min(most_chunked, batch.sequences)
    return records, partial, spacing


def _chunk_fits_int32(array: Layout) -> bool:
    return array.strides[1] * _CHUNK < 2**31


def _holds_pairs(array: Layout | None) -> bool:
    """Whether the scan can access two adjacent elements at a time."""
    if array is None:
        return True
    aligned = array.narrow(3, 0, 1).alignment >= 2 * array.itemsize
    return aligned and array.shape[3] % 2 == 0 and _chunk_fits_int32(array)


def _key_copies(scratch: Scratch, q: Layout, k: Layout, factor: str) -> tuple[Layout | None, ...]:
    """Padded copies of q and k, unless the scan can take them as matrix operands in place."""
    per_unit = 16 // SIZES[factor]
    *rows, key_dim = k.shape
    usable = all(x.dtype == factor and x.aligned and _chunk_fits_int32(x) for x in (q, k))
    if usable and key_dim % per_unit == 0:
        return None, None
    shape = (*rows, ceil_div(key_dim, per_unit) * per_unit)
    return scratch("q", shape, factor), scratch("k", shape, factor)


def add_chunks(p: Planner, rule: DeltaRuleParams, factor: str, scratch: Scratch) -> None:
    """Writes the outputs and states of the sequences of at least `chunked_from` tokens.

    Everything else that the op writes is left to the caller.
    """
    target, width = p.target, variants.padded_keys(rule)
    records, spare, spacing = _lay_out_records(rule)
    q_copy, k_copy = _key_copies(scratch, given(rule.q), given(rule.k), factor)
    params = kernels.DeltaChunkParams(
        rule, q_copy or rule.q, k_copy or rule.k, q_copy is not None, spare, spacing
    )
    mix_rows = (2 if factor == "float32" else 3) * _CHUNK
    mixes = scratch("mixes", (records, rule.value_heads, mix_rows * _CHUNK), factor)
    vectors = scratch("vectors", (records, rule.value_heads, kernels.CHUNK_VECTORS * _CHUNK))
    kernels.delta_prepare(
        p,
        params,
        (records, rule.key_heads),
        _THREADS,
        Factor=factor,
        Width=width,
        Matrix=target.has_matrix,
        q_copy=q_copy,
        k_copy=k_copy,
        mixes=mixes,
        vectors=vectors,
    )

    panel = min(width, _PANEL_BYTES // SIZES[factor])
    # Products that take many instructions would overflow the instruction cache if all unrolled.
    brief = target.has_matrix and not (target.tensor_cores and factor == "float32")
    # float16's divisors take the last registers that a whole column of the state would leave.
    parts = 1 if target.many_registers and factor != "float16" else width // _HELD_KEYS
    kernels.delta_scan(
        p,
        params,
        _scan_groups(rule, parts),
        _THREADS,
        T=given(rule.v).dtype,
        Factor=factor,
        Width=width,
        Parts=parts,
        Step=min(panel // kernels.TILE // parts, width if brief else 2),
        Matrix=target.has_matrix,
        # Fetching a chunk ahead takes 60 registers, which the widest keys cannot spare.
        Ahead=target.many_registers and panel == width,
        Paired=_holds_pairs(rule.v) and _holds_pairs(rule.o),
        mixes=mixes,
        vectors=vectors,
    )

"""Plans attention on a GPU.

A step of up to 16 tokens attends to the earlier keys, and then finishes, which adds and stores its
own. A longer chunk is stored first, and then attends and finishes in passes of bounded scratch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from metalrt._plan.dispatches import MAX_GROUPS
from metalrt._plan.layout import ceil_div, given
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner
from metalrt.ops._attention import kernels
from metalrt.ops._attention.kernels import AttentionParams
from metalrt.ops._shared.sequences import INT32_MAX

_TILE = 16
_SIMDS = 4  # of a threadgroup that attends or stores
_PASS_BYTES = 32 << 20
_NARROW = ("float16", "bfloat16")


class _Kernel(NamedTuple):
    """One of the two that attend, with its template arguments."""

    launch: Callable[..., None]
    rows: int  # of a threadgroup
    keys: int  # that it takes at a time
    resident: int  # the threadgroups that a core has registers for


def _with_units(params: AttentionParams) -> AttentionParams | None:
    """Sets the caches' strides in units of 16 bytes, if kernels can load both so."""
    keys, values = given(params.key_cache), given(params.value_cache)
    alike = keys.dtype == values.dtype and keys.byte_strides == values.byte_strides
    whole = keys.aligned and values.aligned and params.dim % 8 == 0 and keys.size > 0
    if not (alike and whole) or min(keys.strides) < 0 or keys.extent()[1] > 16 * INT32_MAX:
        return None
    page, row, head = (stride // 16 for stride in keys.byte_strides[:3])
    return params._replace(page_units=page, row_units=row, head_units=head)


def _choose(target: Target, params: AttentionParams, dtype: str | None) -> _Kernel:
    """`dtype` is that of caches with strides in units."""
    roomy, rows = target.many_registers, params.batch.max_tokens * params.group
    if rows > kernels.VECTOR_ROWS and target.has_matrix and dtype in _NARROW:
        # Wide slices of a head leave more SIMD groups for more rows, which share the loads.
        steps = 8 if roomy and params.pitch > 64 and not params.stepping else 4
        width = params.pitch // (_TILE * steps)
        tiles = functools.partial(
            kernels.attention_tiles, T=dtype, Steps=steps, Width=width, Ahead=roomy
        )
        return _Kernel(tiles, _TILE * _SIMDS // width, kernels.STAGE_KEYS, 2)
    depth = (4 if roomy else 2) // (1 if dtype in _NARROW else 2)
    kind = dtype.upper() if dtype else "ANY_FLOAT"
    vector = functools.partial(kernels.attention_vector, Type=kind, Depth=depth)
    keys = _SIMDS * depth * kernels.MAX_HEAD_DIM // params.pitch
    return _Kernel(vector, kernels.VECTOR_ROWS, keys, 3)


def _add_passes(p: Planner, params: AttentionParams) -> None:
    batch, heads, outer = params.batch, params.heads, given(params.y).shape[0]
    in_units = _with_units(params)
    kernel = _choose(p.target, params, given(in_units.key_cache).dtype if in_units else None)
    span, fitting = batch.tokens, _PASS_BYTES // (4 * outer * heads * params.pitch)
    if not params.stepping:
        span = min(span, max(fitting, _TILE), MAX_GROUPS[1] // heads)
    tokens = max(min(batch.max_tokens, span), 1)
    row_groups = ceil_div(tokens * params.group, kernel.rows)
    most_keys = min(params.capacity, params.window + tokens)
    wanted = kernel.resident * p.target.cores // (batch.sequences * row_groups * params.kv_heads)
    splits = max(min(wanted, ceil_div(most_keys, kernel.keys), fitting // span), 1)

    rows = outer * heads * span
    if rows * splits * params.pitch > INT32_MAX:
        raise OverflowError(f"{rows * splits} rows of partial results")
    scratch = {
        "queries": p.scratch((rows * params.stepping, kernels.MAX_HEAD_DIM), "float32"),
        "sums": p.scratch((rows, splits, params.pitch), "float32"),
        "stats": p.scratch((rows, splits, 2), "float32"),
    }
    params = (in_units or params)._replace(
        span=span,
        row_groups=row_groups,
        splits=splits,
        split_shift=kernel.keys.bit_length() - 1,
    )
    attending = batch.sequences, row_groups * params.kv_heads, splits
    finishing = batch.sequences, tokens, heads + params.stepping * params.kv_heads
    # Few heads leave room to share out each one's splits and new keys.
    simds = 8 if params.stepping and batch.sequences * heads <= 2 * p.target.cores else 2
    for first in range(0, batch.tokens, span):
        params = params._replace(first_token=first)
        kernel.launch(p, params, attending, 32 * _SIMDS, **scratch)
        kernels.attention_finish(p, params, finishing, 32 * simds, Simds=simds, **scratch)


def add_attention(p: Planner, params: AttentionParams) -> None:
    batch, apart = params.batch, 0 if params.interleaved else params.turned
    short = batch.max_tokens <= kernels.STEP_TOKENS
    params = params._replace(
        pitch=max(64, 1 << (params.dim - 1).bit_length()),
        stepping=params.stepping and short and params.y is not None,
        apart=apart,
        whole_quads=params.dim % 4 == apart % 4 == 0,
        group_inverse=ceil_div(2**31, params.group),
        kv_heads_inverse=ceil_div(2**31, params.kv_heads),
        inverse_dim=1 / params.dim,
    )
    if not params.stepping:
        grid = batch.sequences * batch.max_tokens, ceil_div(params.kv_heads, _SIMDS)
        kernels.attention_store(p, params, grid, 32 * _SIMDS)
    if params.y is not None and params.y.size:
        _add_passes(p, params)

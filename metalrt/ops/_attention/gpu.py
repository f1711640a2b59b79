"""Plans attention on a GPU.

A step of up to 16 tokens attends to the earlier keys, and then finishes, which adds and stores its
own. A longer chunk is stored first, and then attends and finishes in passes of bounded scratch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from metalrt._plan.layout import ceil_div, given
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner
from metalrt.ops._attention import kernels
from metalrt.ops._attention.kernels import AttentionParams
from metalrt.ops._shared.sequences import INT32_MAX

_TILE = 16
_TILES_SIMDS = 4
_VECTOR_SIMDS = 8
_STORE_SIMDS = 4
_GROUPS_A_CORE = 2
_PREFILL_SPLIT = 256  # keys; fewer would not repay the partial results of so many rows
_PASS_BYTES = 32 << 20
_MAX_GRID = 65535


class _Kernel(NamedTuple):
    """One of the two that attend, with its threads and template arguments."""

    launch: Callable[..., None]
    rows: int  # of a threadgroup
    keys: int  # that it takes at a time
    narrow: bool  # it rounds the queries to 16 bits


def _with_units(params: AttentionParams) -> AttentionParams | None:
    """Sets the caches' strides in units of 16 bytes, if kernels can load both so."""
    keys, values = given(params.key_cache), given(params.value_cache)
    alike = keys.dtype == values.dtype and keys.byte_strides == values.byte_strides
    whole = keys.aligned and values.aligned and params.dim % 8 == 0
    if not (alike and whole) or min(keys.strides) < 0 or keys.extent()[1] > 16 * INT32_MAX:
        return None
    page, row, head = (stride // 16 for stride in keys.byte_strides[:3])
    return params._replace(page_units=page, row_units=row, head_units=head)


def _choose(target: Target, dtype: str | None, rows: int, pitch: int) -> _Kernel:
    """`dtype` is that of caches with strides in units, and `rows` those of a KV head."""
    roomy = target.registers > 128
    if rows > kernels.VECTOR_ROWS and target.has_matrix and dtype in ("float16", "bfloat16"):
        # Wide slices of a head leave more SIMD groups for more rows, which share the loads.
        steps = 8 if roomy and pitch > 64 and rows > _TILE * _TILES_SIMDS * 64 // pitch else 4
        width = pitch // (_TILE * steps)
        tiles = functools.partial(
            kernels.attention_tiles,
            threads=32 * _TILES_SIMDS,
            T=dtype,
            Steps=steps,
            Width=width,
            Ahead=roomy,
        )
        return _Kernel(tiles, _TILE * _TILES_SIMDS // width, kernels.STAGE_KEYS, narrow=True)
    depth = (4 if roomy else 2) // (1 if dtype in ("float16", "bfloat16") else 2)
    vector = functools.partial(
        kernels.attention_vector,
        threads=32 * _VECTOR_SIMDS,
        Type=dtype.upper() if dtype else "ANY_FLOAT",
        Depth=depth,
        Simds=_VECTOR_SIMDS,
    )
    keys = _VECTOR_SIMDS * depth * kernels.MAX_HEAD_DIM // pitch
    return _Kernel(vector, kernels.VECTOR_ROWS, keys, narrow=False)


def add_attention(p: Planner, params: AttentionParams) -> None:
    batch, kv_heads, group = params.batch, params.kv_heads, params.group
    stepping = params.y is not None and batch.max_tokens <= kernels.STEP_TOKENS
    if not stepping:
        grid = batch.sequences * batch.max_tokens, ceil_div(kv_heads, _STORE_SIMDS)
        kernels.attention_store(p, params, grid, 32 * _STORE_SIMDS)
    if params.y is None or not params.y.size:
        return

    pitch = max(64, 1 << (params.dim - 1).bit_length())
    in_units = _with_units(params)
    dtype = in_units and given(in_units.key_cache).dtype
    kernel = _choose(p.target, dtype, batch.max_tokens * group, pitch)
    outer = params.y.shape[0]
    span, fitting = batch.tokens, _PASS_BYTES // (4 * outer * params.heads * pitch)
    if not stepping:
        span = min(span, max(fitting, _TILE), max(_MAX_GRID // params.heads, 1))
    tokens = max(min(batch.max_tokens, span), 1)
    row_groups = ceil_div(tokens * group, kernel.rows) * kv_heads
    split_step = kernel.keys if stepping else _PREFILL_SPLIT
    most_keys = min(params.capacity, params.window + tokens)
    wanted = _GROUPS_A_CORE * p.target.cores // (batch.sequences * row_groups)
    splits = max(min(wanted, ceil_div(most_keys, split_step), fitting // span), 1)

    partials = outer * params.heads * span * splits
    if partials * pitch > INT32_MAX:
        raise OverflowError(f"{partials} rows of partial results")
    sums, stats = p.scratch((partials, pitch), "float32"), p.scratch((partials, 2), "float32")
    params = (in_units or params)._replace(
        pitch=pitch,
        span=span,
        splits=splits,
        split_step=split_step,
        stepping=stepping,
        narrow_queries=kernel.narrow,
    )
    simds = 8 if stepping else 2
    finishing = batch.sequences, tokens, params.heads + stepping * kv_heads
    for first in range(0, batch.tokens, span):
        params = params._replace(first_token=first)
        kernel.launch(p, params, (batch.sequences, row_groups, splits), sums=sums, stats=stats)
        kernels.attention_finish(
            p, params, finishing, 32 * simds, Simds=simds, sums=sums, stats=stats
        )

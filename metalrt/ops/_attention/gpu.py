"""Plans attention on a GPU: prepare the new tokens, attend in splits of the keys, and merge those.

The vector kernel prepares its own queries and a single token's key, so a decode step takes two
dispatches. So does a long chunk, whose rows fill the GPU without splits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from metalrt._plan.layout import ceil_div, given
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner
from metalrt.ops._attention import kernels
from metalrt.ops._attention.kernels import AttentionParams
from metalrt.ops._shared.sequences import INT32_MAX, count_spans

_TILE = 16
_THREADS = 128  # of a threadgroup that prepares or merges
_NARROW = ("float16", "bfloat16")


class _Kernel(NamedTuple):
    """One of the two that attend, with its template arguments and its threads."""

    launch: Callable[..., None]
    rows: int  # of a threadgroup
    keys: int  # that it takes at a time
    resident: int  # the threadgroups that keep a core busy


def _with_units(params: AttentionParams) -> AttentionParams | None:
    """Sets the caches' strides in units of 16 bytes, if kernels can load both so."""
    keys, values = given(params.key_cache), given(params.value_cache)
    alike = keys.dtype == values.dtype and keys.byte_strides == values.byte_strides
    whole = keys.aligned and values.aligned and params.dim % 8 == 0 and keys.size > 0
    if not (alike and whole) or min(keys.strides) < 0 or keys.extent()[1] > 16 * INT32_MAX:
        return None
    page, row, head = (stride // 16 for stride in keys.byte_strides[:3])
    return params._replace(page_units=page, row_units=row, head_units=head)


def _tiling(target: Target, pitch: int, rows: int) -> tuple[int, ...]:
    if not target.tensor_cores:
        width = pitch // 64
        simds = 8 if width * ceil_div(rows, _TILE) > 4 and width > 1 else 4
        return 4, width, 1, 2 if width == 1 else 1, simds, 1 if width == 8 else 2, 2
    if rows <= _TILE:
        return pitch // 64, 4, 1, 2 if pitch < 512 else 1, 4, 2, 2
    width = max(pitch // 128, 1)
    return pitch // 16 // width, width, 1, 2 if width < 2 else 1, 4 if width < 2 else 8, 2, 2


def _tiles(target: Target, dtype: str, pitch: int, rows: int) -> _Kernel:
    steps, width, row_tiles, key_tiles, simds, stages, resident = _tiling(target, pitch, rows)
    launch = functools.partial(
        kernels.attention_tiles,
        threads=32 * simds,
        T=dtype,
        Steps=steps,
        Width=width,
        RowTiles=row_tiles,
        KeyTiles=key_tiles,
        Simds=simds,
        Stages=stages,
        Ahead=target.tensor_cores,
    )
    return _Kernel(launch, simds // width * row_tiles * _TILE, key_tiles * _TILE, resident)


def _vector(target: Target, dtype: str | None, pitch: int) -> _Kernel:
    """`dtype` is that of caches with strides in units."""
    simds, slices = kernels.VECTOR_SIMDS, ceil_div(pitch, kernels.SLICE)
    in_flight = 32 if target.many_registers else 16  # registers of keys and values
    depth = max(in_flight // (slices * (8 if dtype in _NARROW else 16)), 1)
    rows = simds if slices == 1 else 2 if dtype in _NARROW else 1  # that the other registers hold
    launch = functools.partial(
        kernels.attention_vector,
        threads=32 * simds,
        Type=dtype.upper() if dtype else "ANY_FLOAT",
        Depth=depth,
        Slices=slices,
        Rows=rows,
    )
    keys = simds * depth * max(kernels.SLICE // pitch, 1)
    # MLX gives an Apple core dozens of SIMD groups of its vector kernel.
    return _Kernel(launch, rows, keys, 3 if target.kind == "cuda" else 16)


def _takes_tiles(target: Target, params: AttentionParams, dtype: str | None, tokens: int) -> bool:
    """Where matrices run on the ordinary ALUs, padding one token's heads to a tile only costs."""
    few = tokens * params.group * max(params.pitch, kernels.SLICE) <= 4 * kernels.SLICE
    padded = tokens == 1 and params.group < 12 and not target.tensor_cores
    return target.has_matrix and dtype in _NARROW and not few and not padded


def _shared_out(target: Target, params: AttentionParams, kernel: _Kernel) -> AttentionParams:
    """Gives each threadgroup its tokens and heads, and splits the keys until the GPU is full."""
    batch, parts = params.batch, ceil_div(params.group, kernel.rows)
    members = ceil_div(params.group, parts)
    span = 1 if params.blocks else max(min(kernel.rows // members, batch.max_tokens), 1)
    spans_per_row = ceil_div(batch.max_tokens, span)
    spans = count_spans(batch, span, spans_per_row)
    most_keys = min(params.capacity, params.window + span)
    if params.blocks:
        most_keys = (params.listed + 1) * params.block_size
    busy = min(spans, batch.sequences * spans_per_row) * params.kv_heads * parts
    wanted = kernel.resident * target.cores // max(busy, 1)
    return params._replace(
        span=span,
        spans=spans,
        spans_per_row=spans_per_row,
        members=members,
        members_inverse=ceil_div(2**31, members),
        parts=parts,
        parts_inverse=ceil_div(2**31, parts),
        splits=max(min(wanted, ceil_div(most_keys, kernel.keys)), 1),
        split_shift=kernel.keys.bit_length() - 1,
    )


def _add_prepare(p: Planner, params: AttentionParams) -> None:
    heads = (params.kv_heads if params.k else 0) + (params.heads if params.queries else 0)
    kernels.attention_prepare(
        p,
        params,
        (count_spans(params.batch, 1, params.batch.tokens), ceil_div(32 * heads, _THREADS)),
        _THREADS,
        Slices=ceil_div(params.pitch, kernels.SLICE),
        stored_keys=params.k and params.key_cache,
        stored_values=params.k and params.value_cache,
        zeroed=params.y if params.direct else None,
    )


def add_attention(p: Planner, params: AttentionParams) -> None:
    batch, y, apart = params.batch, params.y, 0 if params.interleaved else params.turned
    params = params._replace(
        pitch=max(64, 1 << (params.dim - 1).bit_length()),
        stepping=False,
        apart=apart,
        whole_quads=params.dim % 4 == apart % 4 == 0,
        inverse_dim=1 / params.dim,
    )
    if y is None or not y.size:
        return _add_prepare(p, params)
    in_units = _with_units(params)
    params, dtype = in_units or params, in_units and given(in_units.key_cache).dtype
    tokens = 1 if params.blocks else batch.max_tokens  # that can share their keys
    if dtype and _takes_tiles(p.target, params, dtype, tokens):
        kernel = _tiles(p.target, dtype, params.pitch, tokens * params.group)
        params = _shared_out(p.target, params, kernel)
        plain = all(x.dtype == "float32" and x.aligned for x in (y, params.gate) if x)
        direct = params.splits == 1 and plain and params.dim == params.pitch
        params = params._replace(queries=p.scratch(y.shape, dtype), direct=direct)
        launch = kernel.launch
    else:
        kernel = _vector(p.target, dtype, params.pitch)
        stepping = bool(params.k) and batch.max_tokens == 1 and not params.blocks
        params = _shared_out(p.target, params, kernel)._replace(stepping=stepping)
        keys, values = (params.key_cache, params.value_cache) if stepping else (None, None)
        launch = functools.partial(kernel.launch, stored_keys=keys, stored_values=values)

    rows, partials = y.size // params.dim, params.splits + params.stepping
    if rows * partials * params.pitch > (8 if params.direct else 1) * INT32_MAX:
        raise OverflowError(f"{rows * partials} rows of partial results")
    if not params.stepping:
        _add_prepare(p, params)
    grid = params.spans, params.kv_heads * params.parts, partials
    if params.direct:
        return launch(p, params, grid, sums=y, stats=None)
    sums, stats = (p.scratch((rows, partials, n), "float32") for n in (params.pitch, 2))
    launch(p, params, grid, sums=sums, stats=stats)
    way_shift = min((ceil_div(partials, kernels.FINISH_AHEAD) - 1).bit_length(), 4)
    threads = params.heads * params.pitch // 4 << way_shift
    finishing = count_spans(batch, 1, batch.tokens), ceil_div(threads, _THREADS)
    params = params._replace(way_shift=way_shift)
    kernels.attention_finish(p, params, finishing, _THREADS, sums=sums, stats=stats)

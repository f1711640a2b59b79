"""Plans attention on a GPU: prepare the new tokens, attend in splits of the keys, and merge those.

The vector kernel prepares its own queries and a single token's key, so a decode step takes two
dispatches. So does a long chunk, whose rows fill the GPU without splits.
"""

import functools

from metalrt._plan.layout import Layout, ceil_div, given
from metalrt._plan.plan import Target
from metalrt._plan.planner import Planner
from metalrt.ops._attention import kernels, variants
from metalrt.ops._attention.kernels import AttentionParams
from metalrt.ops._shared.sequences import INT32_MAX, count_spans

_THREADS = 128  # of a threadgroup that prepares or merges
_FILL = 16  # SIMD groups to a core


def _with_units(params: AttentionParams) -> AttentionParams | None:
    """Sets the caches' strides in units of 16 bytes, if kernels can load both so."""
    keys, values = given(params.key_cache), given(params.value_cache)
    alike = keys.dtype == values.dtype and keys.byte_strides == values.byte_strides
    whole = keys.aligned and values.aligned and params.dim % 8 == 0 and keys.size > 0
    if not (alike and whole) or min(keys.strides) < 0 or keys.extent()[1] > 16 * INT32_MAX:
        return None
    page, row, head = (stride // 16 for stride in keys.byte_strides[:3])
    return params._replace(page_units=page, row_units=row, head_units=head)


def _is_usual(params: AttentionParams, dtype: str | None) -> bool:
    """Whether this is the call that a model makes, for which kernels have shorter forms."""
    tokens = params.q, params.k, params.v, params.gate, params.y, params.q_norm, params.k_norm
    floats = all(x.dtype == "float32" and x.aligned for x in tokens if x)
    whole = params.dim == params.pitch and params.whole_quads and params.page_shift >= 0
    return bool(dtype == "float16" and floats and whole and not params.blocks)


def _shared_out(
    target: Target, params: AttentionParams, kernel: variants.Variant
) -> AttentionParams:
    """Gives each threadgroup its tokens and heads, and splits the keys until the GPU is full."""
    batch, parts = params.batch, ceil_div(params.group, kernel.rows)
    members = ceil_div(params.group, parts)
    span = 1 if params.blocks else max(min(kernel.rows // members, batch.max_tokens), 1)
    per_row = ceil_div(batch.max_tokens, span)
    spans = min(count_spans(batch, span, per_row), batch.sequences * per_row)
    most_keys = min(params.capacity, params.window + span)
    if params.blocks:
        most_keys = (params.listed + 1) * params.block_size
    wanted = kernel.resident * target.cores // max(spans * params.kv_heads * parts, 1)
    spare = params.stepping and wanted >= 16  # one more for the step's own key
    splits = max(min(wanted - spare, ceil_div(most_keys, kernel.keys)), 1)
    return params._replace(
        span=span,
        spans=spans,
        spans_per_row=per_row if spans == batch.sequences * per_row else 0,
        members=members,
        members_inverse=ceil_div(2**31, members),
        parts=parts,
        parts_inverse=ceil_div(2**31, parts),
        splits=splits,
        last_split=splits - 1 + spare,
        split_shift=kernel.keys.bit_length() - 1,
    )


def _add_prepare(p: Planner, params: AttentionParams, dim: int) -> None:
    tokens, heads = count_spans(params.batch, 1, params.batch.tokens), params.heads
    # Heads that share a SIMD group share its RoPE angles, but there must be enough to fill the GPU.
    share = max(min(tokens * heads // (_FILL * p.target.cores), 8), 1)
    jobs = (params.kv_heads if params.k else 0) + (ceil_div(heads, share) if params.queries else 0)
    kernels.attention_prepare(
        p,
        params._replace(share=share),
        (tokens, ceil_div(32 * jobs, _THREADS)),
        _THREADS,
        Dim=dim,
        stored_keys=params.k and params.key_cache,
        stored_values=params.k and params.value_cache,
        zeroed=params.y if params.direct else None,
    )


def _add_finish(
    p: Planner, params: AttentionParams, dim: int, step: bool, sums: Layout, stats: Layout
) -> None:
    way_shift = min((ceil_div(sums.shape[1], kernels.FINISH_AHEAD) - 1).bit_length(), 4)
    threads = params.heads * params.pitch // 4 << way_shift
    grid = count_spans(params.batch, 1, params.batch.tokens), ceil_div(threads, _THREADS)
    params = params._replace(way_shift=way_shift)
    kernels.attention_finish(p, params, grid, _THREADS, Dim=dim, Step=step, sums=sums, stats=stats)


def add_attention(p: Planner, params: AttentionParams) -> None:
    batch, y, apart = params.batch, params.y, 0 if params.interleaved else params.turned
    params = params._replace(
        pitch=max(64, 1 << (params.dim - 1).bit_length()),
        stepping=False,
        apart=apart,
        whole_quads=params.dim % 4 == apart % 4 == 0,
        inverse_dim=1 / params.dim,
    )
    slices = ceil_div(params.pitch, kernels.SLICE)
    if y is None or not y.size:
        return _add_prepare(p, params, slices)
    in_units = _with_units(params)
    params, dtype = in_units or params, in_units and given(in_units.key_cache).dtype
    dim = params.dim if _is_usual(params, dtype) else slices  # as `Dim` of params.h
    step = dim != slices and batch.tokens == 1 and not batch.offsets
    tokens = 1 if params.blocks else batch.max_tokens  # that can share their keys
    all_keys = batch.sequences * params.kv_heads * min(params.capacity, params.window)
    if dtype and variants.takes_tiles(
        p.target, dtype, params.pitch, tokens, params.group, all_keys
    ):
        kernel = variants.tiles(p.target, dtype, params.pitch, tokens * params.group)
        params = _shared_out(p.target, params, kernel)
        plain = all(x.dtype == "float32" and x.aligned for x in (y, params.gate) if x)
        direct = params.splits == 1 and plain and params.dim == params.pitch
        params = params._replace(queries=p.scratch(y.shape, dtype), direct=direct)
        launch = functools.partial(kernel.launch, Dim=dim)
    else:
        kernel = variants.vector(p.target, dtype, params.pitch)
        stepping = bool(params.k) and batch.max_tokens == 1 and not params.blocks
        params = _shared_out(p.target, params._replace(stepping=stepping), kernel)
        keys, values = (params.key_cache, params.value_cache) if stepping else (None, None)
        launch = functools.partial(
            kernel.launch, Dim=dim, Step=step, stored_keys=keys, stored_values=values
        )

    rows, partials = y.size // params.dim, params.splits + params.stepping
    if rows * partials * params.pitch > (8 if params.direct else 1) * INT32_MAX:
        raise OverflowError(f"{rows * partials} rows of partial results")
    if not params.stepping:
        _add_prepare(p, params, dim)
    grid = params.spans, params.kv_heads * params.parts, params.last_split + 1
    if params.direct:
        return launch(p, params, grid, kernel.threads, sums=y, stats=None)
    sums, stats = (p.scratch((rows, partials, n), "float32") for n in (params.pitch, 2))
    launch(p, params, grid, kernel.threads, sums=sums, stats=stats)
    _add_finish(p, params, dim, step, sums, stats)

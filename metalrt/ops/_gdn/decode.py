"""Launches the kernels that shaders/gdn/decode.h describes, and says which calls they take."""

from metalrt._dtypes import CODES
from metalrt._plan.layout import Layout, ceil_div, given
from metalrt._plan.planner import Planner
from metalrt.ops._gdn import kernels, variants
from metalrt.ops._gdn.kernels import ConvParams, DeltaRuleParams, LayerParams, TokenSteps
from metalrt.ops._gdn.variants import ANY_FLOAT, THREADS, Fusion
from metalrt.ops._shared.kernels import BatchParams

_MOST_HEADS = 2**15  # for which `head_inverse` is exact
_MOST_KEYS = 128


def _fits(params: ConvParams | DeltaRuleParams, *arrays: Layout | None) -> bool:
    """Whether this is a decode step, whose states are alike and whose strides fit 32 bits."""
    batch, state = params.batch, params.state
    steps = [step for array in arrays if array is not None for step in array.strides]
    return (
        batch.max_tokens == 1
        and (batch.tokens == 1 or batch.offsets is not None)
        and state is not None
        and state.strides == given(params.state_out).strides
        and all(abs(step) < 2**31 for step in (*steps, *state.strides[1:]))
    )


def _grid(batch: BatchParams, groups: int) -> tuple[int, int, int]:
    rows = kernels.GRID_ROWS
    return groups, min(batch.sequences, rows), ceil_div(batch.sequences, rows)


def _is_whole(params: ConvParams | DeltaRuleParams) -> bool:
    b = params.batch
    plain = not (b.offsets or b.lengths or b.slots or b.fresh or b.keep or b.all_fresh)
    return plain and bool(params.outputs) and b.sequences <= min(b.pool, kernels.GRID_ROWS)


def _steps(array: Layout | None) -> TokenSteps:
    """Either B or T is 1, and has a stride of 0."""
    rows, tokens, head = (0, 0, 0) if array is None else array.strides[:3]
    return TokenSteps(rows + tokens, head)


def _dtype(array: Layout | None) -> int:
    return 0 if array is None else CODES[array.dtype]


def _line(rule: DeltaRuleParams) -> int:
    return given(rule.state).strides[3 if variants.along_k(rule) else 2]


def takes_step(rule: DeltaRuleParams, fusion: Fusion | None) -> bool:
    arrays = [rule.q, rule.k, rule.v, rule.g, rule.beta, rule.o]
    if fusion is not None:
        conv, *gates = fusion
        if conv.width > kernels.TAPS:
            return False
        arrays += [conv.x, given(conv.state).narrow(0, 0, 1), conv.weight, *gates]
    small = rule.key_dim <= _MOST_KEYS and rule.value_heads <= _MOST_HEADS
    near = abs(_line(rule)) * (max(rule.key_dim, rule.value_dim) + THREADS) < 2**30
    return small and near and rule.chunked_from > 1 and _fits(rule, *arrays)


def _fused(params: kernels.DeltaDecodeParams, fusion: Fusion) -> kernels.DeltaDecodeParams:
    conv, a_log, dt_bias = fusion
    state, weight = given(conv.state), given(conv.weight)
    return params._replace(
        state_form=variants.state_form(state),
        conv_slot_step=state.strides[0],
        conv_channel_step=state.strides[1],
        conv_past_step=state.strides[2],
        history=conv.history,
        a_log_step=a_log.strides[0],
        a_log_dtype=_dtype(a_log),
        dt_bias_step=dt_bias.strides[0],
        dt_bias_dtype=_dtype(dt_bias),
        width=conv.width,
        weight_channel_step=weight.strides[0],
        tap_step=weight.strides[1],
        weight_dtype=_dtype(weight),
        conv_dtype=_dtype(state),
    )


def add_step(p: Planner, rule: DeltaRuleParams, fusion: Fusion | None) -> None:
    state, line, along_k = given(rule.state), _line(rule), variants.along_k(rule)
    kind = variants.step_type(rule, fusion)
    conv, a_log, dt_bias = fusion or (ConvParams(), None, None)
    q, k, v = (conv.x or array for array in (rule.q, rule.k, rule.v))
    # While the GPU has room for them, more threads with less to do shorten the step.
    groups = rule.batch.sequences * rule.value_heads * rule.value_dim // kernels.TEAMS
    columns = 1 if groups <= 8 * p.target.cores else 2
    slices = ceil_div(rule.value_dim, kernels.TEAMS * columns)
    ragged = rule.key_dim % 4 or rule.value_dim % columns or line % (4 if along_k else columns)
    divisor = rule.key_heads if rule.tiled else rule.value_heads // rule.key_heads
    params = kernels.DeltaDecodeParams(
        slot_step=state.strides[0],
        head_step=state.strides[1],
        slice_shift=(slices - 1).bit_length(),
        in_place=rule.in_place,
        batch=rule.batch,
        head_inverse=ceil_div(2**31, divisor),
        tiled=rule.tiled,
        key_heads=rule.key_heads,
        value_dim=rule.value_dim,
        qk_l2norm=rule.qk_l2norm,
        outputs=rule.outputs,
        scale=rule.scale,
        g_dtype=_dtype(rule.g),
        beta_dtype=_dtype(rule.beta),
        inputs=tuple(map(_steps, (q, k, v))),
        g_steps=_steps(rule.g),
        beta_steps=_steps(rule.beta),
        o_steps=_steps(rule.o),
        key_dim=rule.key_dim,
        line=line,
        dtypes=tuple(map(_dtype, (q, k, v))),
        whole_vectors=not ragged,
    )
    kernels.delta_decode(
        p,
        params if fusion is None else _fused(params, fusion),
        _grid(rule.batch, rule.value_heads << params.slice_shift),
        THREADS,
        Type=kind,
        Keys=variants.padded_keys(rule),
        Line=0 if kind == ANY_FLOAT else line,
        Columns=columns,
        AlongK=along_k,
        Fused=fusion is not None,
        Whole=_is_whole(rule) and slices == 1 << params.slice_shift,
        state=state,
        state_out=rule.state_out,
        q=q,
        k=k,
        v=v,
        g=rule.g,
        beta=rule.beta,
        o=rule.o,
        weight=conv.weight,
        conv_state=conv.state,
        a_log=a_log,
        dt_bias=dt_bias,
    )


def takes_finish(layer: LayerParams, conv: ConvParams) -> bool:
    norm = given(layer.norm)
    aligned_norm = norm.dtype == given(layer.z).dtype and variants.holds_vectors(norm, 0, 4)
    fits = conv.history <= kernels.TAPS and _fits(conv, conv.x, layer.z, layer.y)
    return fits and aligned_norm and variants.finish_type(layer, conv) != ANY_FLOAT


def add_finish(p: Planner, layer: LayerParams, conv: ConvParams, o: Layout | None) -> None:
    slot_step, channel_step, past_step = given(conv.state).strides
    params = kernels.FinishDecodeParams(
        norm_groups=variants.norm_groups(layer),
        value_heads=layer.value_heads,
        value_dim=layer.value_dim,
        sigmoid_gate=layer.sigmoid_gate,
        eps=layer.eps,
        inverse_dim=1 / layer.value_dim,
        z_steps=_steps(layer.z),
        y_steps=_steps(layer.y),
        slot_step=slot_step,
        channel_step=channel_step,
        past_step=past_step,
        history=conv.history,
        state_form=variants.state_form(conv.state_out),
        in_place=conv.in_place,
        channels=conv.channels,
        x_step=_steps(conv.x).token,
        batch=conv.batch,
    )
    kernels.finish_decode(
        p,
        params,
        _grid(conv.batch, params.norm_groups + ceil_div(conv.channels, THREADS)),
        THREADS,
        Type=variants.finish_type(layer, conv),
        Whole=_is_whole(conv),
        o=o,
        z=layer.z,
        norm=layer.norm,
        y=layer.y,
        x=conv.x,
        state=conv.state,
        state_out=conv.state_out,
    )

"""Everything between a Gated DeltaNet layer's input and output projections."""

import dataclasses
from typing import Literal

from metalrt._batch import Batch
from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats, State
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._gdn import kernels, schedule
from metalrt.ops._gdn.conv import check_conv
from metalrt.ops._gdn.delta_rule import HeadMap, RuleState, check_state
from metalrt.ops._shared.sequences import (
    WHOLE_ROWS,
    BatchArrays,
    as_batch,
    check_batch,
    refuse_type,
)

Gate = Literal["silu", "sigmoid"]


@dataclasses.dataclass(frozen=True, eq=False)
class GDNWeights:
    """The parameters of one `gdn_layer`, as arrays of any float types on the op's device.

    Attributes:
        conv: [C, W], the taps of the causal convolution.
        a_log, dt_bias: [Hv], as in `gdn_gating`.
        norm: [V], the gain of the gated RMS norm.
        eps: Added to the mean square in that norm.
        gate: What that norm's gate does to z: "silu", or "sigmoid" as in Qwen4.
    """

    conv: Array
    a_log: Array
    dt_bias: Array
    norm: Array
    eps: float = 1e-6
    gate: Gate = "silu"


@op("gdn_layer", results=("y",), frameworks=True)
def _gdn_layer(
    p: Planner,
    qkv: Floats,
    z: Floats,
    a: Floats,
    b: Floats,
    conv: Floats,
    a_log: Floats,
    dt_bias: Floats,
    norm: Floats,
    conv_state: State,
    conv_state_out: State | None,
    state: RuleState,
    state_out: RuleState | None,
    arrays: BatchArrays,
    *,
    eps: float,
    gate: Gate,
    head_map: HeadMap,
    method: schedule.Method,
    matrix_dtype: schedule.MatrixDtype | None,
    outputs: bool,
    max_tokens: int | None,
) -> None:
    mix = check_conv(p, qkv, conv, conv_state, conv_state_out)
    p.match(z, "B", "T", "Hv", "V")
    p.match(a, "B", "T", "Hv")
    p.match(b, "B", "T", "Hv")
    p.match(a_log, "Hv")
    p.match(dt_bias, "Hv")
    p.match(norm, "V")
    rule = check_state(p, state, state_out, head_map)
    heads, keys, values = rule.value_heads, rule.key_dim, rule.value_dim
    key_heads, spare = divmod(mix.channels - heads * values, 2 * keys)
    if spare or key_heads < 1 or heads % key_heads:
        sizes = f"Hv = {heads}, K = {keys} and V = {values}"
        channels = f"have C = 2 * Hk * K + Hv * V channels, where Hk divides Hv, {sizes}"
        refuse(qkv, channels, mix.channels)
    batch = check_batch(p, arrays, max_tokens, qkv, state)
    if eps < 0:
        refuse("eps", "not be negative", eps)
    y = p.output((z.shape, z.dtype), outputs, [mix.state_out, rule.state_out])
    layer = kernels.LayerParams(
        batch=batch,
        key_heads=key_heads,
        value_heads=heads,
        key_dim=keys,
        value_dim=values,
        channels=mix.channels,
        width=mix.width,
        history=mix.history,
        scale=rule.scale,
        eps=eps,
        sigmoid_gate=gate == "sigmoid",
        tiled=rule.tiled,
        in_place=rule.in_place,
        conv_in_place=mix.in_place,
        outputs=outputs,
        chunked_from=schedule.CHUNKED_FROM[method],
        qkv=p.dense_rows(qkv),
        z=p.dense_rows(z),
        y=y and p.dense_rows(y),
        a=a,
        b=b,
        conv=conv,
        a_log=a_log,
        dt_bias=dt_bias,
        norm=norm,
        conv_state=conv_state,
        conv_state_out=mix.state_out,
        state=state,
        state_out=rule.state_out,
    )
    if p.target.is_cpu:
        kernels.cpu_gdn_layer(p, layer)
    else:
        mix = mix._replace(batch=batch, x=layer.qkv, silu=True, outputs=outputs)
        rule = rule._replace(batch=batch, key_heads=key_heads, qk_l2norm=True, outputs=outputs)
        schedule.add_layer(p, layer, mix, rule, method, matrix_dtype or qkv.dtype)


def gdn_layer(
    qkv: A,
    z: Array,
    a: Array,
    b: Array,
    weights: GDNWeights,
    conv_state: Array,
    state: Array,
    *,
    head_map: HeadMap = "grouped",
    method: schedule.Method = "auto",
    matrix_dtype: schedule.MatrixDtype | None = None,
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Array | None = None,
    conv_state_out: Array | None = None,
    out: A | None = None,
) -> A:
    """Runs a Gated DeltaNet layer between its projections, and returns y like `z`.

    That is `causal_conv1d` with SiLU, `gdn_gating`, `gated_delta_rule` with `qk_l2norm`, and then
    for each head y = norm * o / sqrt(mean(o ** 2) + eps) * gate(z). Intermediates are float32.
    Unless chunked, up to 16 tokens take at most two dispatches, and give the bits of single steps.

    Args:
        qkv: [B, T, C], with the channels as q | k | v, so C = 2 * Hk * K + Hv * V.
        z: [B, T, Hv, V].
        a, b: [B, T, Hv], as in `gdn_gating`.
        conv_state: [slots, C, S], as in `causal_conv1d`. It is updated in place.
        state: float32 [slots, Hv, K, V], as in `gated_delta_rule`. It is updated in place.
        head_map: "grouped" or "tiled", as in `gated_delta_rule`.
        method: As in `gated_delta_rule`. With "chunked" or "recurrent", a sequence gives the same
            bits however it is split into calls at multiples of 64 tokens, or on the CPU of 16.
        matrix_dtype: What a GPU's chunked form rounds its matrix operands to, by default the dtype
            of `qkv`. It gives float32 inputs the speed and the accuracy of 16-bit ones.
        batch: How sequences share the call. By default there are B, and sequence i is in slot i.
        outputs: False only advances the states, and returns None.
        state_out, conv_state_out: Receive the live slots' new state, and the input stays as it was.
    """
    batch = WHOLE_ROWS if batch is None else as_batch("gdn_layer", batch)
    if not isinstance(weights, GDNWeights):
        refuse_type("gdn_layer", "weights", "a metalrt.ops.GDNWeights", weights)
    conv_state_out = None if conv_state_out is conv_state else conv_state_out
    state_out = None if state_out is state else state_out
    conv, a_log, dt_bias, norm = weights.conv, weights.a_log, weights.dt_bias, weights.norm
    arrays = qkv, z, a, b, conv, a_log, dt_bias, norm, conv_state, conv_state_out, state, state_out
    options = (weights.eps, weights.gate, head_map, method, matrix_dtype, outputs, batch._bound)
    return _gdn_layer.run(arrays + batch._arrays, options, out)

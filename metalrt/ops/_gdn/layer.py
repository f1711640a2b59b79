"""Everything between a Gated DeltaNet layer's input and output projections."""

import dataclasses
from typing import Any

from metalrt._batch import Batch
from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import Argument, Op, Result, Role
from metalrt._plan.planner import Planner
from metalrt._plan.tensor import Tensor
from metalrt.ops._gdn.conv import check_conv
from metalrt.ops._gdn.delta_rule import STATE_ARGUMENTS, WINDOW, check_state, stage_rows
from metalrt.ops._gdn.layer_plan import plan_layer
from metalrt.ops._shared.sequences import (
    BATCH_ARGUMENTS,
    WHOLE_ROWS,
    bind_batch,
    bind_state,
    check_batch,
    refuse_type,
    written_state,
)


@dataclasses.dataclass(frozen=True, eq=False)
class GDNWeights:
    """The parameters of one `gdn_layer`, as arrays of any float types on the op's device.

    Attributes:
        conv: [C, W], the taps of the causal convolution.
        a_log, dt_bias: [Hv], as in `gdn_gating`.
        norm: [V], the gain of the gated RMS norm.
        eps: Added to the mean square in that norm.
    """

    conv: Any
    a_log: Any
    dt_bias: Any
    norm: Any
    eps: float = 1e-6


class _Layer(Op):
    name = "gdn_layer"
    arguments = (
        *(Argument(name) for name in ("qkv", "z", "a", "b", "conv", "a_log", "dt_bias", "norm")),
        Argument("conv_state", role=Role.STATE),
        Argument("conv_state_out", role=Role.STATE, optional=True),
        *STATE_ARGUMENTS,
        *BATCH_ARGUMENTS,
    )
    options = ("eps", "head_map", "outputs", "max_tokens")
    results = ("y",)
    cpu_kernel = "gdn_layer"
    params = "LayerParams"

    def check(self, call: Call) -> tuple[Result | None]:
        check_conv(call, "qkv", "conv", "conv_state")
        call.match("z", "B", "T", "Hv", "V")
        call.match("a", "B", "T", "Hv")
        call.match("b", "B", "T", "Hv")
        call.match("a_log", "Hv")
        call.match("dt_bias", "Hv")
        call.match("norm", "V")
        check_state(call)
        heads, keys, values = call.value_heads, call.key_dim, call.value_dim
        call.key_heads, spare = divmod(call.channels - heads * values, 2 * keys)
        if spare or call.key_heads < 1 or heads % call.key_heads:
            sizes = f"Hv = {heads}, K = {keys} and V = {values}"
            rule = f"have C = 2 * Hk * K + Hv * V channels, where Hk divides Hv, {sizes}"
            call.refuse("qkv", rule, call.channels)
        check_batch(call, "qkv", call.state)
        if call.number("eps") < 0:
            call.refuse("eps", "not be negative", call.eps)
        call.scale, call.chunked_from = keys**-0.5, WINDOW + 1
        return (Result(call.z.shape, call.z.dtype) if call.flag("outputs") else None,)

    def written(self, call: Call) -> tuple[Tensor, Tensor]:
        return written_state(call, "conv_state"), written_state(call, "state")

    def bind(self, planner: Planner, call: Call) -> None:
        stage_rows(planner, call, "qkv", "z", "y")
        bind_batch(call)
        call.conv_in_place = bind_state(call, "conv_state")
        call.in_place = bind_state(call, "state")

    def plan(self, planner: Planner, call: Call) -> None:
        plan_layer(planner, call.fields())


_run = Launcher(_Layer()).run


def gdn_layer(
    qkv: Any,
    z: Any,
    a: Any,
    b: Any,
    weights: GDNWeights,
    conv_state: Any,
    state: Any,
    *,
    head_map: str = "grouped",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Any = None,
    conv_state_out: Any = None,
    out: Any = None,
) -> Any:
    """Runs a Gated DeltaNet layer between its projections, and returns y like `z`.

    That is `causal_conv1d` with SiLU, `gdn_gating`, `gated_delta_rule` with `qk_l2norm`, and then
    for each head y = norm * o / sqrt(mean(o ** 2) + eps) * SiLU(z). Intermediates are float32.
    Sequences of up to 16 tokens take at most two dispatches, and give the bits of single steps.

    Args:
        qkv: [B, T, C], with the channels as q | k | v, so C = 2 * Hk * K + Hv * V.
        z: [B, T, Hv, V].
        a, b: [B, T, Hv], as in `gdn_gating`.
        conv_state: [slots, C, S], as in `causal_conv1d`. It is updated in place.
        state: float32 [slots, Hv, K, V], as in `gated_delta_rule`. It is updated in place.
        head_map: "grouped" or "tiled", as in `gated_delta_rule`.
        batch: How sequences share the call. By default row i of B is a sequence, in slot i.
        outputs: False only advances the states, and returns None.
        state_out, conv_state_out: Receive the live slots' new state, and the input stays as it was.
    """
    if batch is None:
        batch = WHOLE_ROWS
    elif not isinstance(batch, Batch):
        refuse_type("gdn_layer", "batch", "a metalrt.Batch", batch)
    if not isinstance(weights, GDNWeights):
        refuse_type("gdn_layer", "weights", "a metalrt.ops.GDNWeights", weights)
    arguments = (
        qkv,
        z,
        a,
        b,
        weights.conv,
        weights.a_log,
        weights.dt_bias,
        weights.norm,
        conv_state,
        None if conv_state_out is conv_state else conv_state_out,
        state,
        None if state_out is state else state_out,
        *batch._arrays,
    )
    return _run(arguments, (weights.eps, head_map, outputs, batch._bound), out)

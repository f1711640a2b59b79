"""The depthwise causal convolution in front of the delta rule."""

from typing import Any

from metalrt._batch import Batch
from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import Argument, Op, Result, Role
from metalrt._plan.planner import Planner
from metalrt._plan.tensor import Tensor
from metalrt.ops._gdn.conv_plan import plan_conv
from metalrt.ops._shared.sequences import (
    BATCH_ARGUMENTS,
    MAX_AXIS,
    WHOLE_ROWS,
    bind_batch,
    bind_state,
    check_batch,
    check_state_out,
    refuse_type,
    written_state,
)


def check_conv(call: Call, x: str, weight: str, state: str) -> None:
    """Checks the arguments of these names, and sets `channels`, `width` and `history`."""
    call.match(x, "B", "T", "C")
    call.channels, call.width = call.match(weight, "C", "W")
    if not 1 <= call.width <= MAX_AXIS:
        call.refuse(weight, f"have a width W in 1..{MAX_AXIS}", call.width)
    check_state_out(call, state)
    call.history = 0
    for name in (state, f"{state}_out"):
        if getattr(call, name) is None:
            continue
        call.history = call.match(name, "slots", "C", "S")[2]
        if not call.width - 1 <= call.history <= MAX_AXIS:
            call.refuse(name, f"hold S >= W - 1 = {call.width - 1} inputs", call.history)
        dtype, own = getattr(call, name).dtype, getattr(call, x).dtype
        if dtype not in (own, "float32"):
            raise TypeError(f"{name} must be float32 or have {x}'s dtype, {own}, got {dtype}")


class _CausalConv(Op):
    name = "causal_conv1d"
    arguments = (
        Argument("x"),
        Argument("weight"),
        Argument("bias", optional=True),
        Argument("state", role=Role.STATE, optional=True),
        Argument("state_out", role=Role.STATE, optional=True),
        *BATCH_ARGUMENTS,
    )
    options = ("activation", "outputs", "max_tokens")
    results = ("y",)
    cpu_kernel = "causal_conv1d"
    params = "ConvParams"

    def check(self, call: Call) -> tuple[Result | None]:
        check_conv(call, "x", "weight", "state")
        call.match("bias", "C")
        check_batch(call, "x", written_state(call, "state"))
        call.silu = call.choice("activation", (None, "silu"))
        return (Result(call.x.shape, call.x.dtype) if call.flag("outputs") else None,)

    def written(self, call: Call) -> tuple[Tensor, ...]:
        state = written_state(call, "state")
        return () if state is None else (state,)

    def bind(self, planner: Planner, call: Call) -> None:
        for name in ("x", "y"):
            tensor = getattr(call, name)
            if tensor is not None and not tensor.unit_stride(1):
                setattr(call, name, planner.dense_rows(tensor))
        bind_batch(call)
        call.in_place = bind_state(call, "state")
        if call.state is None:
            call.state, call.in_place, call.batch["all_fresh"] = call.state_out, True, True

    def plan(self, planner: Planner, call: Call) -> None:
        plan_conv(planner, call.fields())


_run = Launcher(_CausalConv()).run


def causal_conv1d(
    x: Any,
    weight: Any,
    state: Any = None,
    *,
    bias: Any = None,
    activation: str | None = "silu",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Any = None,
    out: Any = None,
) -> Any:
    """Convolves each channel of `x` [B, T, C] with its own taps, and returns y like `x`.

    Args:
        weight: [C, W]. The last tap multiplies the newest input.
        state: [slots, C, S] with S >= W - 1, float32 or of x's dtype: the last S inputs, oldest
            first. It is updated in place. None means zero history.
        bias: [C], added before the activation.
        activation: "silu" or None.
        batch: How sequences share the call. By default row i of B is a sequence, in slot i.
        outputs: False only advances the state, and returns None.
        state_out: Receives the live slots' new state, and `state` stays as it was.
    """
    if batch is None:
        batch = WHOLE_ROWS
    elif not isinstance(batch, Batch):
        refuse_type("causal_conv1d", "batch", "a metalrt.Batch", batch)
    if state_out is state:
        state_out = None
    arguments = (x, weight, bias, state, state_out, *batch._arrays)
    return _run(arguments, (activation, outputs, batch._bound), out)

"""The depthwise causal convolution in front of the delta rule."""

from typing import Literal

from metalrt._batch import Batch
from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats, State
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._gdn import kernels, runs
from metalrt.ops._shared.sequences import (
    MAX_AXIS,
    WHOLE_ROWS,
    BatchArrays,
    as_batch,
    check_batch,
    check_state_out,
)

Activation = Literal[None, "silu"]


def check_conv(
    p: Planner, x: Layout, weight: Layout, state: Layout | None, state_out: Layout | None
) -> kernels.ConvParams:
    """The parameters that follow from these arguments."""
    p.match(x, "B", "T", "C")
    channels, width = p.match(weight, "C", "W")
    if not 1 <= width <= MAX_AXIS:
        refuse(weight, f"have a width W in 1..{MAX_AXIS}", width)
    check_state_out(p, state, state_out)
    history = 0
    for array in filter(None, (state, state_out)):
        history = p.match(array, "slots", "C", "S")[2]
        if not width - 1 <= history <= MAX_AXIS:
            refuse(array, f"hold S >= W - 1 = {width - 1} inputs", history)
        if array.dtype not in (x.dtype, "float32"):
            raise TypeError(
                f"{array.name} must be float32 or have {x.name}'s dtype, {x.dtype}, "
                f"got {array.dtype}"
            )
    return kernels.ConvParams(
        channels=channels,
        width=width,
        history=history,
        in_place=state is None or state_out is None,
        weight=weight,
        state=state or state_out,
        state_out=state_out or state,
    )


@op("causal_conv1d", results=("y",), frameworks=True)
def _causal_conv1d(
    p: Planner,
    x: Floats,
    weight: Floats,
    bias: Floats | None,
    state: State | None,
    state_out: State | None,
    arrays: BatchArrays,
    *,
    activation: Activation,
    outputs: bool,
    max_tokens: int | None,
) -> None:
    conv = check_conv(p, x, weight, state, state_out)
    p.match(bias, "C")
    batch = check_batch(p, arrays, max_tokens, x, conv.state_out)
    y = p.output((x.shape, x.dtype), outputs, [conv.state_out])
    x = x if x.unit_stride(1) else p.dense_rows(x)
    y = y if y is None or y.unit_stride(1) else p.dense_rows(y)
    batch = batch._replace(all_fresh=state is None)
    conv = conv._replace(batch=batch, x=x, y=y, bias=bias, silu=bool(activation), outputs=outputs)
    if p.target.is_cpu:
        kernels.cpu_causal_conv1d(p, conv)
    else:
        runs.add_conv(p, conv)


def causal_conv1d(
    x: A,
    weight: Array,
    state: Array | None = None,
    *,
    bias: Array | None = None,
    activation: Activation = "silu",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Array | None = None,
    out: A | None = None,
) -> A:
    """Convolves each channel of `x` [B, T, C] with its own taps, and returns y like `x`.

    Args:
        weight: [C, W]. The last tap multiplies the newest input.
        state: [slots, C, S] with S >= W - 1, float32 or of x's dtype: the last S inputs, oldest
            first. It is updated in place. None means zero history.
        bias: [C], added before the activation.
        activation: "silu" or None.
        batch: How sequences share the call. By default there are B, and sequence i is in slot i.
        outputs: False only advances the state, and returns None.
        state_out: Receives the live slots' new state, and `state` stays as it was.
    """
    batch = WHOLE_ROWS if batch is None else as_batch("causal_conv1d", batch)
    arrays = (x, weight, bias, state, None if state_out is state else state_out)
    return _causal_conv1d.run(arrays + batch._arrays, (activation, outputs, batch._bound), out)

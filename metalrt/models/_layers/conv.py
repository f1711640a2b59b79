"""A depthwise causal convolution over the tokens, with its state."""

from typing import Literal

from metalrt import Batch, Buffer, ops
from metalrt.models._context import Context, State


class CausalConv:
    """Convolves each channel of x [B, T, C] with its `taps` [C, W], the last for the newest."""

    def __init__(self, taps: Buffer, activation: Literal[None, "silu"] = None) -> None:
        self.taps, self.activation = taps, activation
        self.caches = (State((taps.shape[0], taps.shape[1] - 1)),)

    def _step(self, x: Buffer, state: Buffer, *, batch: Batch, outputs: bool) -> Buffer:
        return ops.causal_conv1d(
            x, self.taps, state, activation=self.activation, batch=batch, outputs=outputs
        )

    def __call__(self, x: Buffer, ctx: Context) -> Buffer:
        return ctx.recur(self._step, [x], self.caches)

"""A depthwise causal convolution over the tokens, with its state."""

from functools import partial
from typing import Literal

from metalrt import Buffer, ops
from metalrt.models._context import Context, State


class CausalConv:
    """Convolves each channel of x [B, T, C] with its `taps` [C, W], the last for the newest."""

    def __init__(self, taps: Buffer, activation: Literal[None, "silu"] = None) -> None:
        self.taps, self.activation = taps, activation
        self.caches = (State((taps.shape[0], taps.shape[1] - 1)),)

    def __call__(self, x: Buffer, ctx: Context) -> Buffer:
        conv = partial(ops.causal_conv1d, activation=self.activation)
        return ctx.recur(
            lambda x, state, **rest: conv(x, self.taps, state, **rest), [x], self.caches
        )

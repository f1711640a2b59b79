"""Qwen3.5 and Qwen3-Next: most layers mix by Gated DeltaNet, and the rest by gated attention."""

import dataclasses
from typing import Literal

from metalrt import Batch, Buffer, ops
from metalrt.models._architectures.llama import Attention
from metalrt.models._context import Context, State


class GatedAttention(Attention):
    """Each head of q is followed by the gate of that head's output."""

    def split(self, heads: Buffer) -> tuple[Buffer, Buffer, Buffer, Buffer]:
        k, v = 2 * self.heads, 2 * self.heads + self.kv_heads
        return heads[:, :, 0:k:2], heads[:, :, k:v], heads[:, :, v:], heads[:, :, 1:k:2]


@dataclasses.dataclass(frozen=True)
class GatedDeltaNet:
    """`inputs` projects to qkv | z | b | a. `state_shape` is [Hv, K, V]."""

    norm: Buffer
    eps: float
    inputs: ops.Weight
    weights: ops.GDNWeights
    out: ops.Weight
    state_shape: tuple[int, int, int]
    head_map: Literal["grouped", "tiled"]

    caches: tuple[State, State]

    def __call__(self, x: Buffer, ctx: Context) -> Buffer:
        rows, channels, heads = x.shape[:2], self.weights.conv.shape[0], self.state_shape[0]
        projected = ops.linear(x, self.inputs, norm=self.norm, eps=self.eps)
        qkv = projected[..., :channels]
        z = projected[..., channels : -2 * heads].reshape(*rows, heads, -1)
        b, a = projected[..., -2 * heads : -heads], projected[..., -heads:]

        def layer(*arrays: Buffer, batch: Batch, outputs: bool) -> Buffer:
            qkv, z, a, b, conv, state = arrays
            return ops.gdn_layer(
                qkv,
                z,
                a,
                b,
                self.weights,
                conv,
                state,
                head_map=self.head_map,
                method=ctx.method,
                batch=batch,
                outputs=outputs,
            )

        y = ctx.recur(layer, (qkv, z, a, b), self.caches)
        return ops.linear(y.reshape(*rows, -1), self.out, residual=x)

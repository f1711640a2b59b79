"""Llama, and Qwen3, whose `Rope` also norms each head of q and k.

A layer is x += attention(norm x), then x += mlp(norm x). The products take in the norm before them
and the sum after them, so a layer is five calls.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from metalrt import Buffer, Device, ops
from metalrt.models._context import Cache, Context, Paged


class Mixer(Protocol):
    """The half of a layer in which tokens meet."""

    @property
    def caches(self) -> Sequence[Cache]: ...

    def __call__(self, x: Buffer, ctx: Context) -> Buffer: ...


@dataclasses.dataclass(frozen=True)
class Attention:
    norm: Buffer
    eps: float
    qkv: ops.Weight
    rope: ops.Rope
    out: ops.Weight
    heads: int
    kv_heads: int
    head_size: int
    caches: tuple[Paged, Paged]

    def split(self, heads: Buffer) -> tuple[Buffer, Buffer, Buffer, Buffer | None]:
        """q, k, v and the output's gate, from all the projected heads [B, T, *, d]."""
        k, v = self.heads, self.heads + self.kv_heads
        return heads[:, :, :k], heads[:, :, k:v], heads[:, :, v:], None

    def __call__(self, x: Buffer, ctx: Context) -> Buffer:
        rows = x.shape[:2]
        projected = ops.linear(x, self.qkv, norm=self.norm, eps=self.eps)
        q, k, v, gate = self.split(projected.reshape(*rows, -1, self.head_size))
        y = ctx.attend(q, k, v, *self.caches, rope=self.rope, gate=gate)
        return ops.linear(y.reshape(*rows, -1), self.out, residual=x)


@dataclasses.dataclass(frozen=True)
class MLP:
    norm: Buffer
    eps: float
    gate: ops.Weight
    up: ops.Weight
    down: ops.Weight

    def __call__(self, x: Buffer) -> Buffer:
        hidden = ops.swiglu(x, self.gate, self.up, norm=self.norm, eps=self.eps)
        return ops.linear(hidden, self.down, residual=x)


@dataclasses.dataclass
class Transformer:
    """A `Network`. The other architectures only put other halves into its layers."""

    device: Device
    vocabulary: int
    width: int
    depth: int
    context: int
    nbytes: int
    token_bytes: int
    table: ops.Weight
    layers: Sequence[tuple[Mixer, Callable[[Buffer], Buffer]]] = dataclasses.field(repr=False)
    norm: Buffer
    eps: float
    output: ops.Weight

    @property
    def caches(self) -> list[Cache]:
        return [cache for mixer, _ in self.layers for cache in mixer.caches]

    def embed(self, tokens: Buffer) -> Buffer:
        # Results take their first argument's storage, so every later activation takes this one's.
        x = self.device.empty((*tokens.shape, self.width), storage="local")
        return ops.embedding(tokens, self.table, out=x)

    def forward(self, tokens: Buffer, ctx: Context) -> Buffer:
        x = self.embed(tokens)
        for i, (mixer, feed_forward) in enumerate(self.layers):
            x = feed_forward(mixer(x, ctx))
            if ctx.tap:
                ctx.tap(i, x)
        return x

    def logits(self, x: Buffer, out: Buffer | None = None) -> Buffer:
        return ops.linear(x, self.output, norm=self.norm, eps=self.eps, out=out)

    def head(self, x: Buffer) -> Buffer:
        return ops.linear(x, self.output)

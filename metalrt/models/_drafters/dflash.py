"""The forward pass of DFlash and DFlash 2.

A block is the anchor, which the target has emitted but not yet run, and then mask tokens. It goes
through Qwen3 layers that attend to the block and to a context made of the target's residuals. Row j
then predicts the token at its own position. The embedding and the head are the target's.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from metalrt import Buffer, ops
from metalrt.models._context import Context, Paged
from metalrt.models._network import Network
from metalrt.ops._speculation.dynamic_conv import dynamic_conv


class Conv(NamedTuple):
    """DFlash 2's two convolutions, before and after half a layer."""

    base: Buffer  # [2, taps, D]
    projection: ops.Weight  # to each row's shifts of those taps, [2, taps, groups]


@dataclasses.dataclass(frozen=True)
class Half:
    """What surrounds the attention or the MLP: a norm before it, and a product and a sum after."""

    norm: Buffer
    eps: float
    out: ops.Weight
    conv: Conv | None

    def __call__(self, x: Buffer, inner: Callable[[Buffer, Buffer | None], Buffer]) -> Buffer:
        """`inner` takes its input, and the norm that it still has to apply."""
        if self.conv is None:
            return ops.linear(inner(x, self.norm), self.out, residual=x)
        base, projection = self.conv
        normed = ops.rms_norm(x, self.norm, eps=self.eps)
        delta = ops.linear(normed, projection).reshape(*x.shape[:2], *base.shape[:2], -1)
        y = ops.linear(inner(dynamic_conv(normed, base[0], delta[:, :, 0]), None), self.out)
        return dynamic_conv(y, base[1], delta[:, :, 1], residual=x)


@dataclasses.dataclass(frozen=True)
class Layer:
    mixing: Half
    q: ops.Weight
    kv: ops.Weight  # apart from q, which the context does not need
    rope: ops.Rope
    causal: bool
    window: int | None
    feeding: Half
    gate: ops.Weight
    up: ops.Weight
    head_size: int
    caches: tuple[Paged, Paged]

    def _heads(self, x: Buffer, weight: ops.Weight, norm: Buffer | None) -> Buffer:
        projected = ops.linear(x, weight, norm=norm, eps=self.mixing.eps)
        return projected.reshape(*x.shape[:2], -1, self.head_size)

    def _keys_and_values(self, x: Buffer, norm: Buffer | None) -> tuple[Buffer, Buffer]:
        heads = self._heads(x, self.kv, norm)
        count = heads.shape[2] // 2
        return heads[:, :, :count], heads[:, :, count:]

    def store(self, context: Buffer, norm: Buffer, ctx: Context) -> None:
        k, v = self._keys_and_values(context, norm)
        # k stands in for the queries, which are not read.
        ctx.attend(k, k, v, *self.caches, rope=self.rope, outputs=False)

    def __call__(self, x: Buffer, ctx: Context) -> Buffer:
        def attend(block: Buffer, norm: Buffer | None) -> Buffer:
            k, v = self._keys_and_values(block, norm)
            q = self._heads(block, self.q, norm)
            y = ctx.attend(
                q, k, v, *self.caches, rope=self.rope, causal=self.causal, window=self.window
            )
            return y.reshape(*block.shape[:2], -1)

        def expand(block: Buffer, norm: Buffer | None) -> Buffer:
            return ops.swiglu(block, self.gate, self.up, norm=norm, eps=self.feeding.eps)

        return self.feeding(self.mixing(x, attend), expand)


class Selector(NamedTuple):
    """The first DFlash has one of rank 0, so that each row chooses by its own logits alone."""

    projection: ops.Weight | None
    predecessor: Buffer  # [vocabulary, rank]
    successor: Buffer
    candidates: int


@dataclasses.dataclass(frozen=True)
class Drafter:
    """A DFlash checkpoint on its target's device.

    Attributes:
        rows: R, the length of a block: the anchor and R - 1 drafts.
        target_layers: Those after which the target's residuals make the context.
        nbytes: The memory that its weights take.
    """

    target: Network
    rows: int
    target_layers: tuple[int, ...]
    nbytes: int
    mask_token: int
    merge: ops.Weight
    context_norm: Buffer
    layers: Sequence[Layer] = dataclasses.field(repr=False)
    norm: Buffer
    eps: float
    selector: Selector

    @property
    def caches(self) -> list[Paged]:
        return [cache for layer in self.layers for cache in layer.caches]

    def absorb(self, features: Buffer, ctx: Context) -> None:
        """Stores the context from the pass's start on, given the residuals [B, T, layers * D]."""
        context = ops.linear(features, self.merge)
        for layer in self.layers:
            layer.store(context, self.context_norm, ctx)

    def hidden(self, anchors: Buffer, ctx: Context) -> Buffer:
        """The block after the final norm, [L, R, D], for anchors [L] at the pass's start.

        Its own keys and values go into the caches too, until `absorb` overwrites them.
        """
        device = self.target.device
        masks = [[self.mask_token] * self.rows] * len(anchors)
        tokens = device.array(masks, "int32", storage="local")
        tokens[:, 0].copy_from(anchors)
        x = self.target.embed(tokens)
        for layer in self.layers:
            x = layer(x, ctx)
        return ops.rms_norm(x, self.norm, eps=self.eps)

    def propose(
        self,
        anchors: Buffer,
        ctx: Context,
        temperature: Buffer | None = None,
        uniforms: Buffer | None = None,
    ) -> ops.Draft[Buffer]:
        """Drafts the R - 1 tokens after each anchor. `uniforms` is [L, R - 1]."""
        hidden = self.hidden(anchors, ctx)
        projection, predecessor, successor, candidates = self.selector
        return ops.dflash2_select(
            self.target.head(hidden),
            hidden[:, :, :0] if projection is None else ops.linear(hidden, projection),
            predecessor,
            successor,
            anchors,
            temperature=temperature,
            uniforms=uniforms,
            candidates=candidates,
        )

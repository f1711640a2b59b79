"""Grouped-query attention with RoPE, over a paged KV cache."""

import itertools
from collections.abc import Mapping
from typing import Literal, Unpack

from metalrt import Buffer, ops
from metalrt.models._checkpoints.weights import Weights
from metalrt.models._context import AttentionOptions, Context, Paged
from metalrt.models._layers.linear import Linear
from metalrt.models._layers.rope import Rotation
from metalrt.models._layers.sizes import Sizes


class Attention:
    """Reads `q_proj`, `k_proj`, `v_proj` and `o_proj` under `weights`.

    Args:
        rotation: None for a layer without RoPE.
        norm: The gain of the norm before it.
        head_norms: Whether `q_norm` and `k_norm` norm each head.
        biases: Which of the projections have one.
        gated: Whether each head of q is followed by a sigmoid gate for that head's output.
        window: How many keys a token sees, with its own. Only those are kept.
        scale: Of the scores. By default it is 1 / sqrt(head_size).
        names: The checkpoint's names for any of those modules.
    """

    def __init__(
        self,
        sizes: Sizes,
        weights: Weights,
        rotation: Rotation | None,
        norm: Buffer | None,
        *,
        head_norms: bool = False,
        biases: Literal["none", "qkv", "all"] = "none",
        gated: bool = False,
        window: int | None = None,
        scale: float | None = None,
        names: Mapping[str, str] = {},
    ) -> None:
        self.sizes, self.gated = sizes, gated
        hidden, size, eps = sizes.hidden, sizes.head_size, sizes.eps
        queries, keys = sizes.heads * size, sizes.kv_heads * size
        rows = {"q_proj": queries << gated, "k_proj": keys, "v_proj": keys}
        self._read_projections(weights, rows, biases != "none", norm)
        out = {names.get("o_proj", "o_proj"): hidden}
        bias = weights.biases(**out) if biases == "all" else None
        self.out = Linear(weights.matrix(queries, **out), bias)

        gains = [weights.norm(names.get(x, x), size) for x in ("q_norm", "k_norm") if head_norms]
        self.options = AttentionOptions(rope=rope(weights, rotation, eps, *gains), scale=scale)
        dtype = weights.cache_dtype(weights.tensor("k_proj.weight", keys, hidden))
        entry = (sizes.kv_heads, size), dtype, window
        self.caches = Paged(*entry), Paged(*entry)

    def _read_projections(
        self, weights: Weights, rows: dict[str, int], bias: bool, norm: Buffer | None
    ) -> None:
        hidden, total = self.sizes.hidden, sum(rows.values())
        weights.split("qkv_proj", (total, hidden), **in_turn(rows))
        stored = {"qkv_proj": total} if "qkv_proj.bias" in weights else rows
        biases = weights.biases(**stored) if bias else None
        self.qkv = Linear(weights.matrix(hidden, **rows), biases, norm, self.sizes.eps)

    def heads(self, x: Buffer) -> tuple[Buffer, Buffer, Buffer, Buffer | None]:
        """q, k, v and the output's gate, each [B, T, heads, head_size]."""
        heads = self.qkv(x).reshape(*x.shape[:2], -1, self.sizes.head_size)
        k = self.sizes.heads << self.gated
        v = k + self.sizes.kv_heads
        gate = heads[:, :, 1:k:2] if self.gated else None
        return heads[:, :, : k : 1 + self.gated], heads[:, :, k:v], heads[:, :, v:], gate

    def __call__(
        self,
        x: Buffer,
        ctx: Context,
        residual: Buffer | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Buffer:
        """Attends from x [B, T, D], and adds `residual`. `options` go to `ctx.attend`."""
        q, k, v, gate = self.heads(x)
        y = ctx.attend(q, k, v, *self.caches, **self.options | {"gate": gate} | options)
        return self.out(y.reshape(*x.shape[:2], -1), residual)


def rope(
    weights: Weights,
    rotation: Rotation | None,
    eps: float,
    q_norm: Buffer | None = None,
    k_norm: Buffer | None = None,
) -> ops.Rope | None:
    """What `ops.attention` does to q and k before it scores them."""
    if rotation is None and q_norm is None:
        return None
    frequencies, scale, interleaved = rotation or ([], 1.0, False)
    return ops.Rope(weights.upload(frequencies), interleaved, scale, q_norm, k_norm, eps)


def in_turn(rows: Mapping[str, int]) -> dict[str, slice]:
    """For `Weights.split`, where a fused matrix has all the rows of each part in turn."""
    ends = itertools.accumulate(rows.values())
    return {name: slice(end - rows[name], end) for name, end in zip(rows, ends, strict=True)}

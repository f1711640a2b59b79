"""Qwen4: Qwen3.5 with sparse attention, several residual streams, and n-gram embeddings.

The residual is [B, T, C, D], for C streams. There are no layer norms and no final norm: a mixer
makes each sublayer's input from the streams, and one more makes the head's.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._architectures import qwen3_5, qwen4_ngrams
from metalrt.models._context import PAGE
from metalrt.models._layers.attention import in_turn, rope
from metalrt.models._layers.conv import CausalConv
from metalrt.models._layers.transformer import Sublayer
from metalrt.ops._gdn.layer import Gate
from metalrt.ops._topk.plan import MAX_K

_SPARSE = (layers.FULL, "indexed_attention", "qwen_sparse_attention")  # all one kind of layer
_MAX_INDEXER_SIZE = 256


class Mixer:
    """A hyper-connection: a gated mean of the normed streams, and a gate for the way back."""

    def __init__(
        self, config: layers.Settings, s: layers.Sizes, w: layers.Weights, *, injects: bool = True
    ) -> None:
        count, self.rank = config.size("hc_count", least=2), config.size("hc_lowrank", 320)
        self.eps, width = s.eps, count * s.hidden
        self.gain = w.norm("hc_norm", width).reshape(count, s.hidden)
        rows = {"input_mix_weight_down": self.rank}
        if injects:
            rows["block_inject_weight"] = count
            w.split("joined", (self.rank + count, width), **in_turn(rows))
        # They are small, and every sublayer's input passes through them.
        down = (w.tensor(f"{name}.weight", n, width) for name, n in rows.items())
        self.down = w.pack(*down, rounding="fine")
        self.up = w.pack(w.tensor("input_mix_weight_up.weight", width, self.rank), rounding="fine")

    def __call__(self, x: Buffer) -> tuple[Buffer, Buffer]:
        """The sublayer's input [B, T, D], and the logits [B, T, C] of the gates for its result."""
        share, normed = 1 / x.shape[2], ops.rms_norm(x, self.gain, eps=self.eps)
        low = ops.linear(normed.reshape(*x.shape[:2], -1), self.down)
        hidden = ops.elementwise(low[..., : self.rank], "silu", input_scale=share)
        gates = ops.linear(hidden, self.up).reshape(x.shape)
        mixed = ops.elementwise(gates, "sigmoid", times=normed, scale=share, sum_axis=-2)
        return mixed, low[..., self.rank :]


class Connected:
    """A sublayer that reads the streams through a mixer, and adds its result to each of them."""

    def __init__(self, mixer: Mixer, inner: Sublayer) -> None:
        self.mixer, self.inner, self.caches = mixer, inner, inner.caches

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        mixed, logits = self.mixer(x)
        y, share = self.inner(mixed, ctx)[:, :, None], 1 / x.shape[2]
        return ops.elementwise(
            logits[..., None], "sigmoid", input_scale=share, scale=2, times=y, residual=residual
        )


class SparseAttention:
    """Gated attention to the blocks of keys that an indexer scores highest, and the newest one.

    A block's key for the indexer comes from the mean of its tokens' raw keys. A convolution makes
    that mean, so the raw keys of an unfinished block are a state like any other.
    """

    def __init__(
        self, config: layers.Settings, s: layers.Sizes, w: layers.Weights, rotation: layers.Rotation
    ) -> None:
        self.dense = layers.Attention(s, w, rotation, None, head_norms=True, gated=True)
        self.heads, turned = config.size("indexer_n_heads"), 2 * len(rotation.frequencies)
        size = config.size("indexer_head_dim", least=turned, most=_MAX_INDEXER_SIZE)
        self.ratio = config.size("indexer_compress_ratio", least=2)
        if size % self.ratio or PAGE % self.ratio:
            config.refuse("indexer_compress_ratio", f"divide {PAGE} and the indexer's {size}")
        self.blocks, spare = divmod(config.size("indexer_budget"), self.ratio)
        if spare or self.blocks > MAX_K:
            config.refuse("indexer_budget", f"be at most {MAX_K} whole blocks of {self.ratio}")
        config.choice("indexer_kv_heads", 1)

        w, rows = w / "indexer", {"q_proj": self.heads * size, "k_proj": size}
        w.split("index_qk_proj", (sum(rows.values()), s.hidden), **in_turn(rows))
        self.project = layers.Linear(w.matrix(s.hidden, **rows))
        self.rope = rope(w, rotation, s.eps, *(w.norm(f"{x}_layernorm", size) for x in "qk"))
        self.mean = CausalConv(w.upload(np.full((size, self.ratio), 1 / self.ratio)))
        self.ones = w.upload(np.ones(self.heads))
        self.keys = layers.Paged((size // self.ratio,), self.dense.caches[0].dtype)
        self.caches = (*self.dense.caches, self.keys, *self.mean.caches)

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        assert self.rope
        heads = self.project(x).reshape(*x.shape[:2], self.heads + 1, -1)
        means = self.mean(heads[:, :, -1], ctx)[:, :, None]
        queries = ctx._block_keys(heads[:, :, :-1], means, self.keys, self.rope, self.ratio)
        weights = self.ones._broadcast(queries.shape[:3])
        blocks = ctx.select(queries, self.keys, weights, k=self.blocks, ratio=self.ratio)
        return self.dense(x, ctx, residual, blocks=blocks, block_size=self.ratio)


class Qwen4(layers.Transformer):
    """Its forward pass ends in the last mixer. A drafter is shown the mean of the streams."""

    def __init__(
        self,
        config: layers.Settings,
        s: layers.Sizes,
        weights: layers.Weights,
        blocks: Sequence[layers.Block],
    ) -> None:
        super().__init__(config, s, weights, blocks, None)
        self.mixer = Mixer(config, s, weights / "hyper_connection_mixer", injects=False)

    def forward(self, tokens: Buffer, ctx: layers.Context) -> Buffer:
        x = self.device.empty((*tokens.shape, *self.mixer.gain.shape), storage="local")
        x.copy_from(self.embed(tokens)[:, :, None])
        for i, block in enumerate(self.blocks):
            x = block(x, ctx)
            if ctx.tap:
                ctx.tap(i, ops.elementwise(x, scale=1 / x.shape[2], sum_axis=-2))
        return self.mixer(x)[0]


def build(config: layers.Settings, weights: layers.Weights) -> Qwen4:
    dense = config.get("model_type") == "qwen4"
    config = config.defaults(head_dim=256, hc_count=4, ngram_size=3, heads_per_ngram=8)
    config = config.defaults(ple_embed_dim=config.size("hidden_size"))
    s = layers.Sizes.read(config)
    rotation = layers.Rotation.read(config, weights, s.head_size, share=1.0)
    kinds = qwen3_5.layer_kinds(config, s.layers, _SPARSE)
    weights = qwen3_5.with_true_gains(config, weights, kinds)
    if weights.container == "safetensors" and not weights.gain_offset:
        raise ValueError(
            f"{config.path}: MLX's conversions of Qwen4 do not say whether their norms include "
            "the 1 that the model adds, and both kinds exist; use the original or a GGUF file"
        )
    gate: Gate = config.choice("output_gate_type", "silu", "sigmoid")
    table = qwen4_ngrams.Tables(config, s, weights)

    def feed_forward(w: layers.Weights) -> Sublayer:
        if dense:
            return layers.MLP(s, w, config.size("intermediate_size"), None)
        normalize = config.choice("norm_topk_prob", True, False)
        return layers.Experts(config, s, w, None, normalize=normalize, shared=True)

    def block(w: layers.Weights, i: int) -> layers.Block:
        mix: Sublayer = (
            qwen3_5.GatedDeltaNet(config, s, w / "linear_attn", None, gate)
            if kinds[i] == qwen3_5.LINEAR
            else SparseAttention(config, s, w / "self_attn", rotation)
        )
        columns = table.columns.get(i)
        return layers.Block(
            *([qwen4_ngrams.NGramLayer(config, s, w / "ple", columns)] if columns else []),
            Connected(Mixer(config, s, w / "attn_hyper_connection"), mix),
            Connected(Mixer(config, s, w / "mlp_hyper_connection"), feed_forward(w / "mlp")),
        )

    network = Qwen4(config, s, weights, [block(weights / "layers" / i, i) for i in range(s.layers)])
    network.host_input = table if table.columns else None
    return network


def _from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    # The converter leaves all of these 0 if it does not know the config's name for sparse layers.
    ratios = sorted(set(own.items("attention.compress_ratios", int)) - {0}) or [4]
    return qwen3_5.from_gguf(own, shapes) | {
        "indexer_compress_ratio": ratios if ratios[1:] else ratios[0],
        "output_gate_type": "sigmoid",  # which GGUF has no key for
        **qwen4_ngrams.from_gguf(own),
    }


_MIXER = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
    "joined": "down_inject",
}
_MIXERS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "output_hc",
}
_GGUF = layers.GGUFNames(
    "qwen4exp",
    keys={
        **qwen3_5.GGUF.keys,
        **qwen4_ngrams.GGUF_KEYS,
        "hc_count": "hyper_connection.count",
        "hc_lowrank": "hyper_connection.low_rank",
        "indexer_n_heads": "attention.indexer.head_count",
        "indexer_head_dim": "attention.indexer.key_length",
        "indexer_budget": "attention.indexer.top_k",
    },
    tensors={
        **qwen3_5.GGUF.tensors,
        **qwen4_ngrams.GGUF_TENSORS,
        **{f"{a}.{b}": f"{_MIXERS[a]}_{_MIXER[b]}" for a in _MIXERS for b in _MIXER},
        **{f"self_attn.indexer.{x}_proj": f"indexer.{x}_proj" for x in "qk"},
        **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
    },
    settings=_from_gguf,
)
QWEN4 = layers.Architecture(("qwen4_exp", "qwen4", "qwen4_moe"), build, _GGUF)

"""LFM2: most layers mix by a short gated convolution, and the rest by attention."""

from collections.abc import Mapping

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._layers.conv import CausalConv

CONV = "conv"
_NAMES = {"o_proj": "out_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}


class ShortConv:
    """out_proj(C · conv(B · u)), where in_proj gives B | C | u. It has no activation."""

    def __init__(self, s: layers.Sizes, w: layers.Weights, taps: int, norm: Buffer) -> None:
        self.inputs = layers.Linear(w.matrix(s.hidden, in_proj=3 * s.hidden), None, norm, s.eps)
        self.conv = CausalConv(w.array("conv.weight", s.hidden, taps))
        self.out = layers.Linear(w.matrix(s.hidden, out_proj=s.hidden))
        self.caches = self.conv.caches

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        parts = self.inputs(x).reshape(*x.shape[:2], 3, -1)
        y = self.conv(ops.multiply(parts[:, :, 0], parts[:, :, 2]), ctx)
        return self.out(ops.multiply(y, parts[:, :, 1], out=y), residual)


def _width(config: layers.Settings, weights: layers.Weights) -> int:
    """The MLP's. Configs give it before or after its adjustment, so the tensors decide."""
    if stored := weights.shape("layers.0.feed_forward.w1.weight"):
        return max(stored[0], 1)
    width = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.choice("block_auto_adjust_ff_dim", True, False):
        return width
    width = int(config.number("block_ffn_dim_multiplier", 1) * (2 * width // 3))
    return width + -width % config.size("block_multiple_of", 256)


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    tied = config.choice("tie_embedding", True, False)
    config = config.defaults(rope_theta=1e6, tie_word_embeddings=tied, num_key_value_heads=8)
    s = layers.Sizes.read(config)._replace(eps=config.number("norm_eps", 1e-5))
    rotation = layers.Rotation.read(config, weights, s.head_size)
    config.choice("conv_bias", False)
    taps, width = config.choice("conv_L_cache", 3, 2, 4), _width(config, weights)
    full = config.items("full_attn_idxs", int) if "full_attn_idxs" in config else range(s.layers)
    usual = [layers.FULL if i in full else CONV for i in range(s.layers)]
    kinds = layers.layer_types(config, (layers.FULL, CONV), usual)

    def block(w: layers.Weights, kind: str) -> layers.Block:
        first, second = w.norm("operator_norm", s.hidden), w.norm("ffn_norm", s.hidden)
        return layers.Block(
            ShortConv(s, w / "conv", taps, first)
            if kind == CONV
            else layers.Attention(
                s, w / "self_attn", rotation, first, head_norms=True, names=_NAMES
            ),
            layers.MLP(s, w / "feed_forward", width, second, names=("w1", "w3", "w2")),
        )

    blocks = [block(weights / "layers" / i, kind) for i, kind in enumerate(kinds)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("embedding_norm", s.hidden))


def _from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    heads = own.items("attention.head_count_kv", int)
    return {"layer_types": [layers.FULL if count else CONV for count in heads]}


_GGUF = layers.GGUFNames(
    "lfm2",
    keys={"norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache"},
    tensors={
        "embedding_norm": ("token_embd_norm", "output_norm"),  # the second is Ollama's
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        **{f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")},
    },
    settings=_from_gguf,
)
LFM2 = layers.Architecture(("lfm2", "lfm2_vl"), build, _GGUF)

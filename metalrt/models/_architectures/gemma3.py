"""Gemma 3: a norm after each sublayer as well as before it, GELU, and mostly sliding windows.

Its residual stream passes float16's range, which the float32 activations hold.
"""

from collections.abc import Mapping, Sequence

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._checkpoints.gguf_settings import read_rope
from metalrt.models._layers import FULL, SLIDING
from metalrt.models._layers.rope import from_settings
from metalrt.models._layers.transformer import Sublayer

_DEFAULTS = {  # transformers', which the released configs rely on
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_LAYERS_OF_4B, _LAYERS_OF_12B, _LAYERS_OF_27B = 34, 48, 62


class PostNorm:
    """scale · (residual + norm(inner x))."""

    def __init__(self, inner: Sublayer, gain: Buffer, eps: float, scale: float = 1) -> None:
        self.inner, self.caches = inner, inner.caches
        self.gain, self.eps, self.scale = gain, eps, scale

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        y, norm = self.inner(x, ctx), layers.on(x, ops.rms_norm)
        return norm(y, self.gain, eps=self.eps, residual=residual, scale=self.scale)


class Gemma(layers.Transformer):
    """Its embeddings are scaled up, and its logits may have a soft cap."""

    def __init__(
        self,
        config: layers.Settings,
        s: layers.Sizes,
        w: layers.Weights,
        blocks: Sequence[layers.Block],
    ) -> None:
        super().__init__(config, s, w, blocks, w.norm("norm", s.hidden))
        for key in "hidden_activation", "hidden_act":
            config.choice(key, "gelu_pytorch_tanh")
        config.choice("attn_logit_softcapping", None)
        cap = "final_logit_softcapping"
        self.cap = config.number(cap) if config.get(cap) else None

    def embed(self, tokens: Buffer) -> Buffer:
        x = super().embed(tokens)
        return ops.multiply(x, self.width**0.5, out=x)

    def logits(self, x: Buffer, out: Buffer | None = None) -> Buffer:
        if not (cap := self.cap):
            return super().logits(x, out)
        return ops.elementwise(super().logits(x), "tanh", input_scale=1 / cap, scale=cap, out=out)


def layer_kinds(config: layers.Settings, count: int) -> Sequence[str]:
    period = config.size("sliding_window_pattern", 6)
    usual = [SLIDING if (i + 1) % period else FULL for i in range(count)]
    return layers.layer_types(config, (FULL, SLIDING), usual)


def rotation(config: layers.Settings, w: layers.Weights, kind: str, size: int) -> layers.Rotation:
    """Each kind of layer has its own base, and scaling is for full attention alone."""
    key, base = ("rope_theta", 1e6) if kind == FULL else ("rope_local_base_freq", 1e4)
    own = {
        "max_position_embeddings": config.get("max_position_embeddings"),
        "rope_theta": config.number(key, base),
        "rope_parameters": config.section("rope_parameters").section(kind).values,
        "rope_scaling": config.get("rope_scaling") if kind == FULL else None,
    }
    rope = layers.Settings(config.path, own, config.names)
    return layers.Rotation.read(rope, w, size) if kind == FULL else from_settings(rope, size)


def build(config: layers.Settings, weights: layers.Weights) -> Gemma:
    config = config.defaults(**_DEFAULTS)
    s, width = layers.Sizes.read(config), config.size("intermediate_size")
    weights = weights.with_gain_offset(weights.container == "safetensors")
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5

    def block(w: layers.Weights, kind: str) -> layers.Block:
        names = "input", "post_attention", "pre_feedforward", "post_feedforward"
        norms = [w.norm(f"{name}_layernorm", s.hidden) for name in names]
        turn = rotation(config, weights, kind, s.head_size)
        window = config.size("sliding_window", 4096) if kind == SLIDING else None
        attention = layers.Attention(
            s, w / "self_attn", turn, norms[0], head_norms=True, window=window, scale=scale
        )
        mlp = layers.MLP(s, w / "mlp", width, norms[2], activation="gelu_tanh")
        return layers.Block(PostNorm(attention, norms[1], s.eps), PostNorm(mlp, norms[3], s.eps))

    blocks = [block(weights / "layers" / i, x) for i, x in enumerate(layer_kinds(config, s.layers))]
    return Gemma(config, s, weights, blocks)


def windows_from_gguf(own: layers.Settings) -> dict[str, object]:
    """The pattern is a period, or has a flag for each layer."""
    pattern = (
        own.get("attention.sliding_window_pattern", 6) if own.get("attention.sliding_window") else 1
    )
    if isinstance(pattern, list):
        return {"layer_types": [SLIDING if slides else FULL for slides in pattern]}
    return {"sliding_window_pattern": pattern}


def _from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    """GGUF leaves out the scale of the scores. Ollama's files get two more settings wrong."""
    count, scalar = own.size("block_count"), own.size("attention.key_length")
    if count == _LAYERS_OF_27B:
        scalar = own.size("embedding_length") // own.size("attention.head_count")
    rope = read_rope(own, own.number("rope.global.freq_base", 1e6))
    found = {"query_pre_attn_scalar": scalar, "rope_scaling": rope} | windows_from_gguf(own)
    if "rope.local.freq_base" in own or "vision.block_count" in own:  # Ollama's
        found["rope_local_base_freq"] = own.get(
            "rope.local.freq_base", own.get("rope.freq_base_swa")
        )
        if count in (_LAYERS_OF_4B, _LAYERS_OF_12B, _LAYERS_OF_27B) and rope.get("factor", 1) == 1:
            rope |= {"rope_type": "linear", "factor": 8}
    if "rope.global.freq_base" in own:  # its first converter wrote Gemma 2's cap
        found["final_logit_softcapping"] = None
    return found


GGUF = layers.GGUFNames(
    "gemma3",
    keys={
        "sliding_window": "attention.sliding_window",
        "rope_local_base_freq": "rope.freq_base_swa",
        "final_logit_softcapping": "final_logit_softcapping",
    },
    tensors={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    settings=_from_gguf,
)
GEMMA3 = layers.Architecture(("gemma3",), build, GGUF)

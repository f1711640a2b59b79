"""An architecture's sizes, from settings named as in transformers' config.json."""

from typing import Literal, NamedTuple

from metalrt.models._checkpoints.rope import Rotation, rotation
from metalrt.models._checkpoints.settings import Settings

# Each architecture's size of a head, where its config leaves that out. Llama's is D / H.
_HEAD_SIZES = {"llama": 0, "qwen3": 128, "qwen3_5": 256, "qwen3_5_moe": 256, "qwen3_next": 256}
# Settings that would change the arithmetic, with the values that leave it alone.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_output_gate": (True,),
    "model_file": (None,),  # mlx-lm would run the checkpoint's own code
}
MAX_LAYERS = 1024
_MAX_HEAD_SIZE = 256


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    head_map: Literal["grouped", "tiled"] = "grouped"

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values


class ExpertSizes(NamedTuple):
    total: int
    chosen: int
    hidden: int
    shared_hidden: int
    normalize: bool


class Layer(NamedTuple):
    """Without `delta` a layer has attention. `feed_forward` is an MLP's hidden size, or experts."""

    delta: DeltaSizes | None
    feed_forward: int | ExpertSizes


class Config(NamedTuple):
    architecture: str
    vocabulary: int
    width: int
    context: int
    eps: float
    tied: bool
    heads: int
    kv_heads: int
    head_size: int
    rotation: Rotation
    layers: tuple[Layer, ...]

    @property
    def hybrid(self) -> bool:
        return _is_hybrid(self.architecture)


def _is_hybrid(architecture: str) -> bool:
    return architecture not in ("llama", "qwen3")


def read_config(top: Settings) -> Config:
    architecture = str(top.values.get("model_type")).removesuffix("_text")
    if architecture not in _HEAD_SIZES:
        top.refuse("model_type", f"be a known architecture ({', '.join(_HEAD_SIZES)})")
    if "dflash_config" in top:
        raise ValueError(f"{top.path}: this is a draft model; give it as the draft of its target")
    text = top.section("text_config") if "text_config" in top else top
    for key, allowed in _FIXED.items():
        top.choice(key, *allowed)
        text.choice(key, *allowed)

    width, heads = text.size("hidden_size"), text.size("num_attention_heads")
    kv_heads = text.size("num_key_value_heads", heads)
    if heads % kv_heads:
        text.refuse("num_key_value_heads", f"divide the {heads} heads")
    usual = _HEAD_SIZES[architecture] or width // heads
    head_size = text.size("head_dim", usual, most=_MAX_HEAD_SIZE)
    context = text.size("max_position_embeddings")
    hybrid = _is_hybrid(architecture)
    return Config(
        architecture,
        vocabulary=text.size("vocab_size"),
        width=width,
        context=context,
        eps=text.number("rms_norm_eps", 1e-6),
        tied=any(part.choice("tie_word_embeddings", False, True) for part in (top, text)),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotation=rotation(text, head_size, context, 0.25 if hybrid else None),
        layers=tuple(
            Layer(_delta(text) if recurrent else None, _feed_forward(text, architecture, i))
            for i, recurrent in enumerate(_recurrent_layers(text, hybrid))
        ),
    )


def _recurrent_layers(text: Settings, hybrid: bool) -> list[bool]:
    count = text.size("num_hidden_layers", most=MAX_LAYERS)
    if "layer_types" not in text:
        interval = text.size("full_attention_interval", 4) if hybrid else 1
        return [(i + 1) % interval > 0 for i in range(count)]
    kinds = text.items("layer_types", str)
    known = ["full_attention", "linear_attention"] if hybrid else ["full_attention"]
    if len(kinds) != count or not set(kinds) <= set(known):
        text.refuse("layer_types", f"be {' or '.join(known)} for each of {count} layers")
    return [kind == "linear_attention" for kind in kinds]


def _delta(text: Settings) -> DeltaSizes:
    sizes = DeltaSizes(
        key_heads=text.size("linear_num_key_heads"),
        value_heads=text.size("linear_num_value_heads"),
        key_size=text.size("linear_key_head_dim", most=_MAX_HEAD_SIZE),
        value_size=text.size("linear_value_head_dim", most=_MAX_HEAD_SIZE),
        taps=text.choice("linear_conv_kernel_dim", 4, 3, 2),
    )
    if sizes.value_heads % sizes.key_heads:
        text.refuse("linear_num_key_heads", f"divide the {sizes.value_heads} value heads")
    return sizes


def _feed_forward(text: Settings, architecture: str, layer: int) -> int | ExpertSizes:
    sparse, normalize = architecture == "qwen3_5_moe", True
    if architecture == "qwen3_next" and layer not in text.items("mlp_only_layers", int):
        sparse = (layer + 1) % text.size("decoder_sparse_step", 1) == 0
        normalize = text.choice("norm_topk_prob", True, False)
    if not sparse:
        return text.size("intermediate_size")
    total = text.size("num_experts")
    return ExpertSizes(
        total,
        chosen=text.size("num_experts_per_tok", most=total),
        hidden=text.size("moe_intermediate_size"),
        shared_hidden=text.size("shared_expert_intermediate_size"),
        normalize=normalize,
    )

"""Turns a GGUF file's metadata into the settings of a config.json."""

import re

from metalrt.models._checkpoints.config import MAX_LAYERS, Config, read_config
from metalrt.models._checkpoints.defaults import gguf_sampling_defaults
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.tensors import Inventory
from metalrt.models._gguf import Header

_ARCHITECTURES = {
    "llama": "llama",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "qwen3next": "qwen3_next",
}
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "is_causal": "attention.causal",
    "full_attention_interval": "full_attention_interval",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "norm_topk_prob": "norm_top_k_prob",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# Read below, and not just renamed.
_DERIVED = {
    "num_hidden_layers": "block_count",
    "layer_types": "attention.recurrent_layers",
    "linear_value_head_dim": "ssm.inner_size",
    "partial_rotary_factor": "rope.dimension_count",
}
_OTHERS = {"nextn_predict_layers", "attention.value_length", "ssm.v_head_reordered"}
# Any further key of the architecture may change the arithmetic, and is refused. When Ollama
# rewrites a file, it also puts llama.cpp's notes of splitting and quantising under that name.
_HARMLESS = re.compile(
    r"vocab_size|vision[._].*|.*_token_id|.*mrope.*|rope\.dimension_sections"
    r"|rope\.scaling\.finetuned|pooling_type|n_deepstack_layers|(split|quantize)\..*"
)
_STOPS = ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id")


def own_settings(header: Header) -> tuple[str, Settings]:
    """GGUF's name for the architecture, and the settings under that name."""
    metadata = Settings(header.path, header.metadata)
    if "general.architecture" not in metadata:
        metadata.refuse("general.architecture", "name the architecture")
    name = metadata.choice("general.architecture", *_ARCHITECTURES)
    metadata.choice("general.type", "model")
    metadata.choice("prism.hadamard.version", None)  # such weights expect rotated activations
    own = {
        key.removeprefix(f"{name}."): _for_all_layers(value) if "head_count" in key else value
        for key, value in header.metadata.items()
        if key.startswith(f"{name}.")
    }
    settings = Settings(header.path, own, {key: f"{name}.{key}" for key in own})
    known = {*_KEYS.values(), *_ROPE_KEYS.values(), *_DERIVED.values(), *_OTHERS}
    for key in own:
        if key not in known and not _HARMLESS.fullmatch(key):
            settings.refuse(key, "be absent, as it is not a known setting")
    return name, settings


def _for_all_layers(count: object) -> object:
    """Ollama gives a count of heads for each layer, which is 0 in the recurrent ones."""
    counts = set(count) - {0} if isinstance(count, list) else set()
    return counts.pop() if len(counts) == 1 else count


def layer_count(own: Settings) -> int:
    """Without the layers for multi-token prediction, which come last."""
    blocks = own.size("block_count", most=MAX_LAYERS)
    if not own.values.get("nextn_predict_layers"):
        return blocks
    return blocks - own.size("nextn_predict_layers", most=blocks - 1)


def gguf_config(architecture: str, own: Settings, inventory: Inventory) -> Config:
    layers = layer_count(own)
    kind = _ARCHITECTURES[architecture]
    if kind == "qwen3_5_moe" and "blk.0.ssm_ba.weight" in inventory:
        kind = "qwen3_next"  # which Ollama's converter calls qwen35moe too
    usual = own.size("embedding_length") // own.size("attention.head_count")
    head_size = own.size("attention.key_length", usual)
    own.choice("attention.value_length", head_size)
    values = {key: own.values.get(name) for key, name in _KEYS.items()} | {
        "model_type": kind,
        "num_hidden_layers": layers,
        "head_dim": head_size,
        "vocab_size": (*inventory.peek("token_embd.weight").shape, 0)[0],
        "tie_word_embeddings": "output.weight" not in inventory,
        "partial_rotary_factor": own.size("rope.dimension_count", head_size) / head_size,
        "rope_parameters": _rope(own),
        "mlp_only_layers": [i for i in range(layers) if f"blk.{i}.ffn_up.weight" in inventory],
    }
    if recurrent := own.items("attention.recurrent_layers", int)[:layers]:
        values["layer_types"] = ["linear_attention" if x else "full_attention" for x in recurrent]
    if "ssm.inner_size" in own:
        size = own.size("ssm.inner_size") // own.size("ssm.time_step_rank")
        values["linear_value_head_dim"] = size
    names = {key: f"{architecture}.{name}" for key, name in (_KEYS | _ROPE_KEYS | _DERIVED).items()}
    config = read_config(Settings(own.path, values, names))

    # llama.cpp's converter reorders Qwen3.5's value heads, and the rows of Llama's q and k.
    if own.choice("ssm.v_head_reordered", kind.startswith("qwen3_5"), True, False):
        tiled = [
            x._replace(delta=x.delta and x.delta._replace(head_map="tiled")) for x in config.layers
        ]
        config = config._replace(layers=tuple(tiled))
    return config._replace(rotation=config.rotation._replace(interleaved=architecture == "llama"))


def _rope(own: Settings) -> dict[str, object]:
    rope = {key: own.values[name] for key, name in _ROPE_KEYS.items() if name in own}
    # As in llama.cpp, a factor alone is linear, and one of 0 is none.
    kind = own.choice("rope.scaling.type", "linear", "yarn", "none")
    if kind == "none" or not rope.get("factor"):
        return {"rope_theta": rope.get("rope_theta", 10000.0)}
    return rope | {"rope_type": kind}


def generation_settings(header: Header) -> tuple[frozenset[int], dict[str, float]]:
    """The stop tokens, and the keywords for `Sampling`."""
    metadata = Settings(header.path, header.metadata)
    stops = (token for key in _STOPS for token in metadata.items(f"tokenizer.ggml.{key}", int))
    return frozenset(stops), gguf_sampling_defaults(header)

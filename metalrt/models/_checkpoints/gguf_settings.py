"""Turns a GGUF file's metadata into the settings of a config.json."""

import re
from collections.abc import Sequence

from metalrt.models._checkpoints.architecture import Architecture, GGUFNames
from metalrt.models._checkpoints.defaults import gguf_sampling_defaults
from metalrt.models._checkpoints.settings import MAX_LAYERS, Settings
from metalrt.models._checkpoints.tensors import Inventory
from metalrt.models._gguf import Header

_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "is_causal": "attention.causal",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attn_factor": "rope.scaling.attn_factor",
}
# These are not just renamed.
_DERIVED = {"num_hidden_layers": "block_count", "partial_rotary_factor": "rope.dimension_count"}
# Any other unread key of the architecture may change the arithmetic, and is refused. When Ollama
# rewrites a file, it also puts llama.cpp's notes of splitting and quantising under that name.
_HARMLESS = re.compile(
    r"vocab_size|(vision|audio|mm)[._].*|.*_token_(id|index)|spatial_merge_size|n_deepstack_layers"
    r"|.*mrope.*|rope\.(dimension_sections|scaling\.finetuned)|pooling_type|(split|quantize)\..*"
    # Converters write these, and llama.cpp does not read them for any architecture of ours.
    r"|attention\.(head_dim|layer_norm_epsilon)|rope\.scaling\.yarn_(attn|ext)_factor"
    r"|use_parallel_residual|tensor_data_layout"
)
_STOPS = ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id")


def own_settings(
    header: Header, known: Sequence[Architecture]
) -> tuple[Architecture, GGUFNames, Settings]:
    """The file's architecture, and the settings under its name."""
    metadata = Settings(header.path, header.metadata)
    if "general.architecture" not in metadata:
        metadata.refuse("general.architecture", "name the architecture")
    by_name = {x.gguf.name: (x, x.gguf) for x in known if x.gguf}
    if not by_name:
        raise ValueError(f"{header.path}: this is GGUF, and the architecture has no GGUFNames")
    name = metadata.choice("general.architecture", *by_name)
    metadata.choice("general.type", "model")
    metadata.choice("prism.hadamard.version", None)  # such weights expect rotated activations
    own = {
        key.removeprefix(f"{name}."): value
        for key, value in header.metadata.items()
        if key.startswith(f"{name}.")
    }
    return *by_name[name], Settings(header.path, own, {key: f"{name}.{key}" for key in own})


def _for_all_layers(count: object) -> object:
    """A size may be given for each layer, and is then 0 in those that have no such part."""
    counts = {x for x in count if x} if isinstance(count, list) else set()
    return counts.pop() if len(counts) == 1 else count


def layer_count(own: Settings) -> int:
    """Without the layers for multi-token prediction, which come last."""
    blocks = own.size("block_count", most=MAX_LAYERS)
    return blocks - own.size("nextn_predict_layers", 0, least=0, most=blocks - 1)


def gguf_config(
    architecture: Architecture, names: GGUFNames, own: Settings, inventory: Inventory
) -> Settings:
    keys, shapes = _KEYS | dict(names.keys), {name: x.shape for name, x in inventory.stored.items()}
    called = {key: f"{names.name}.{name}" for key, name in (keys | ROPE_KEYS | _DERIVED).items()}
    given = {key: own.get(name) for key, name in keys.items()}
    sizes = Settings(own.path, given | {key: _for_all_layers(given[key]) for key in _KEYS}, called)
    usual = sizes.size("hidden_size") // sizes.size("num_attention_heads")
    head_size = sizes.size("head_dim", usual)
    own.choice("attention.value_length", head_size)
    values = sizes.values | {
        "model_type": architecture.model_types[0],
        "num_hidden_layers": layer_count(own),
        "head_dim": head_size,
        "vocab_size": (*inventory.peek("token_embd.weight").shape, 0)[0],
        "tie_word_embeddings": "output.weight" not in inventory,
        "partial_rotary_factor": own.size("rope.dimension_count", head_size) / head_size,
        "rope_parameters": read_rope(own),
        "gguf_interleaved": names.interleaved,
    }
    if down := next((shapes[x] for x in shapes if x.endswith(".ffn_down_exps.weight")), None):
        values.setdefault("moe_intermediate_size", down[-1])  # which Ollama may leave out
    if names.settings:
        values |= names.settings(own, shapes)
    for key in own.values:
        if key not in own.read and not _HARMLESS.fullmatch(key):
            own.refuse(key, "be absent, as it is not a known setting")
    return Settings(own.path, values, called)


def read_rope(own: Settings, base: float = 10000.0) -> dict[str, object]:
    """The section `rope_parameters`, with `base` if the file gives none."""
    rope = {key: own.get(name) for key, name in ROPE_KEYS.items() if name in own}
    rope.setdefault("rope_theta", base)
    rope.setdefault("factor", own.get("rope.scale_linear"))  # its name in the first files
    # As in llama.cpp, a factor alone is linear, and one of 0 is none. Ollama has two more
    # names for none.
    kind = own.choice("rope.scaling.type", "linear", "yarn", "none", "default", "")
    if kind == "yarn" and rope["factor"]:
        return rope
    own.choice("rope.scaling.attn_factor", 1.0)
    plain = {"rope_theta": rope["rope_theta"]}
    scaled = kind == "linear" and rope["factor"]
    return plain | {"rope_type": kind, "factor": rope["factor"]} if scaled else plain


def generation_settings(header: Header) -> tuple[frozenset[int], dict[str, object]]:
    """The stop tokens, and the keywords for `Sampling`."""
    metadata = Settings(header.path, header.metadata)
    stops = (token for key in _STOPS for token in metadata.items(f"tokenizer.ggml.{key}", int))
    return frozenset(stops), gguf_sampling_defaults(header)

"""Qwen3.5 and Qwen3-Next. Hv / Hk is not Hk."""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.models.checkpoints.editing import edit_folder
from tests.models.checkpoints.recipe import COMMON, Tiny

_HYBRID = COMMON | {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
_MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN3_5 = _HYBRID | {"rope_parameters": _HYBRID["rope_parameters"] | _MROPE}
_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 128,
}
_DENSE = _QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True}
_MOE = _QWEN3_5 | _EXPERTS | {"model_type": "qwen3_5_moe_text"}
_NEXT = _HYBRID | _EXPERTS | {"model_type": "qwen3_next"}
# What GGUF cannot say: dense layers among the experts, and weights that do not sum to 1.
_NEXT_MIXED = _NEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["full_attention", "linear_attention"] * 2,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "norm_topk_prob": False,
}
# Wide enough for blocks of 256. Every expert is chosen, since rounding would swap close ones.
WIDE = _MOE | {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 8,
    "num_experts": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 64,
}
_MIXED_TYPES = ("ffn_down_exps=q5_k", "ffn_up_exps=q3_k", "attn_k=iq4_xs", "attn_gate=q5_0")
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "out_hidden_size": 64,
}


def less_one(name, values):
    """The norms multiply by 1 + weight."""
    return values - 1 if name.endswith("norm.weight") and "linear_attn" not in name else values


def _random_head(model):
    """For multi-token prediction. Its experts are stored one by one, as Qwen3-Next's are."""
    rng, width = np.random.default_rng(1), model.config.hidden_size
    head = {"fc.weight": rng.normal(0, (2 * width) ** -0.5, (width, 2 * width))}
    for norm, gain in {
        "norm": 1.9,
        "pre_fc_norm_embedding": 0.27,
        "pre_fc_norm_hidden": 0.5,
    }.items():
        head[f"{norm}.weight"] = gain * rng.uniform(0.6, 1.4, width) - 1
    for name, tensor in model.model.layers[1].state_dict().items():
        values = rng.permuted(tensor.numpy(), axis=-1)
        if ".experts." not in name:
            head[f"layers.0.{name}"] = values
            continue
        parts = ("gate", "up") if "gate_up" in name else ("down",)
        for i, expert in enumerate(values):
            for part, rows in zip(parts, np.split(expert, len(parts)), strict=True):
                head[f"layers.0.mlp.experts.{i}.{part}_proj.weight"] = rows
    return {f"mtp.{name}": np.array(values, np.float32, order="C") for name, values in head.items()}


def _save_released(model, folder):
    """As Qwen3.5 was released: inside a model with vision, with stacked experts, and with MTP."""
    import torch
    import transformers
    from safetensors.numpy import save_file

    from tests.models.checkpoints.originals import save_tokenizer

    text, folder = model.config, folder / "released"
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict() | {"mtp_num_hidden_layers": 1},
        vision_config=_VISION,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    whole.save_pretrained(folder, save_original_format=False, max_shard_size="400KB")
    save_tokenizer(folder)

    mtp = _random_head(model)
    save_file(mtp, folder / "model-mtp.safetensors", {"format": "pt"})
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"] |= dict.fromkeys(mtp, "model-mtp.safetensors")
    path.write_text(json.dumps(index))


def _save_next(model, folder):
    """mlx-lm reads Qwen3-Next's RoPE only where transformers 4 put it."""
    older = {"rope_theta": 300.0, "partial_rotary_factor": 0.25, "rope_parameters": None}
    edit_folder(folder / "plain", folder / "chat", **older)
    edit_folder(folder / "chat", folder / "released", lambda x: x.update(_random_head(model)))


def _quantise(source, folder):
    from tests.models.checkpoints import conversions

    conversions.q8_0(source, folder)


def _fuse_and_mix_types(source, folder):
    from tests.models.checkpoints import conversions, llama_cpp, originals

    conversions.fused(source, folder)
    with tempfile.TemporaryDirectory() as scratch:
        originals.new_model(WIDE, less_one).save_pretrained(scratch)
        originals.save_tokenizer(scratch)
        wide, mixed = Path(scratch, "wide.gguf"), folder / "mixed.gguf"
        llama_cpp.convert(scratch, wide, "--outtype=f32", "--no-mtp")
        overrides = [word for rule in _MIXED_TYPES for word in ("--tensor-type", rule)]
        llama_cpp.quantize(wide, mixed, "Q4_K_M", *overrides)
        conversions.dequantize(mixed)


_RELEASED = {"adjust": less_one, "write": _save_released, "source": "released"}
MODELS = {
    "qwen3_5": Tiny(_DENSE, (6, 64), convert=_quantise, quantised=("q8_0.gguf",), **_RELEASED),
    "qwen3_5_moe": Tiny(_MOE, convert=_fuse_and_mix_types, quantised=("mixed.gguf",), **_RELEASED),
    "qwen3_next": Tiny(_NEXT, (5, 64), (), less_one, _save_next, "released"),
    "qwen3_next_mixed": Tiny(_NEXT_MIXED, None, None, less_one),
}

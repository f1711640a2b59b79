"""Gemma 3, and Gemma 4 dense, with experts, and as E2B. All have a tokenizer like Gemma's."""

import json

import numpy as np

from tests.models.checkpoints.editing import edit_folder
from tests.models.checkpoints.recipe import COMMON, Tiny

_S, _F = "sliding_attention", "full_attention"
_GEMMA = COMMON | {"sliding_window": 8, "layer_types": [_S, _F], "pad_token_id": None}
_GEMMA3 = _GEMMA | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        _S: {"rope_type": "default", "rope_theta": 50.0},
        _F: {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
    },
}
_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        _S: {"rope_type": "default", "rope_theta": 50.0},
        _F: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    },
}
_DENSE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_EXPERTS = {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 96}
_E2B = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [_S, _S, _F, _S, _F],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 320,
}
_CONTROLS = [
    *("<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>"),
    *("<|think|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
]
_TURNS = (
    "{{ bos_token }}{% for m in messages %}OPEN{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content }}CLOSE\n{% endfor %}OPENmodel\n"
)


def _adjust(name, values):
    rng = np.random.default_rng(list(name.encode()))
    if name.endswith(("scale", "layernorm_1.weight", "layernorm_2.weight")):
        return rng.uniform(0.4, 2, values.shape) * (8 if name.endswith("router.scale") else 1)
    # Gemma 4 leaves it to this gain to scale the scores.
    return values / 4 if name.endswith("q_norm.weight") else values


def _save_tokenizer(folder, marks):
    """Letters and a few merges, with a token for each other byte, in both of Gemma's files."""
    import tokenizers
    import transformers
    from sentencepiece import sentencepiece_model_pb2

    letters = [*"\n▁abcdefghijklmnopqrstuvwxyz"]
    merges = [("▁", letter) for letter in letters[2:]]
    pieces = [*_CONTROLS, *(f"<0x{i:02X}>" for i in range(256)), *letters, *map("".join, merges)]
    ids = {piece: i for i, piece in enumerate(pieces[:320])}
    merges = [pair for pair in merges if "".join(pair) in ids]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    bpe.normalizer, steps = tokenizers.normalizers.Replace(" ", "▁"), tokenizers.decoders
    bpe.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    bpe.add_special_tokens(_CONTROLS)
    template = _TURNS.replace("OPEN", marks[0]).replace("CLOSE", marks[1])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=_CONTROLS[4:],
        chat_template=template,
    ).save_pretrained(folder)

    proto = sentencepiece_model_pb2.ModelProto()
    proto.trainer_spec.byte_fallback = True
    for piece, i in ids.items():
        kind = "UNKNOWN" if piece == "<unk>" else "CONTROL" if piece in _CONTROLS else "NORMAL"
        proto.pieces.add(piece=piece, score=-i, type="BYTE" if piece[:3] == "<0x" else kind)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())


def _set_text_config(folder, drop, **values):
    config = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in config["text_config"].items() if key not in drop}
    config |= {"text_config": text | values, "vocab_size": 320}  # mlx-lm reads that one here
    (folder / "config.json").write_text(json.dumps(config))


def _write_gemma3(model, folder):
    """The released config has the keys of transformers 4."""
    from tests.models.checkpoints.multimodal import save_released

    save_released(model, folder, "gemma3", {"image_size": 32, "patch_size": 2})
    _save_tokenizer(folder / "released", _CONTROLS[4:6])
    older = {"rope_theta": 500.0, "rope_local_base_freq": 50.0}
    older["sliding_window_pattern"] = len(model.model.layers)
    older["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
    _set_text_config(folder / "released", {"rope_parameters", "layer_types"}, **older)


def _write_gemma4(model, folder):
    """`layer_scalar` is no parameter, so it is still 1. The released config has `global_` keys."""
    import torch

    from tests.models.checkpoints.multimodal import save_released

    for i, layer in enumerate(model.model.layers):
        layer.layer_scalar.fill_((0.4, 1.7)[i % 2])
    model.save_pretrained(folder / "plain")
    edit_folder(folder / "plain", folder / "chat")
    tokens = np.load(folder / "expected.npz")["tokens"]
    logits = model(torch.from_numpy(tokens)[None]).logits[0].numpy()
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits)

    vision = {"head_dim": 16, "num_key_value_heads": 2, "position_embedding_size": 4}
    save_released(model, folder, "gemma4", vision)
    _save_tokenizer(folder / "released", _CONTROLS[6:8])
    heads = 1 if model.config.attention_k_eq_v else None
    older = {"global_head_dim": 64, "num_global_key_value_heads": heads}
    _set_text_config(folder / "released", {"per_layer_config"}, **older)


def _gemma4(config):
    return Tiny(config, adjust=_adjust, write=_write_gemma4, source="released")


# GGUF has no keys for Gemma 3's scale and pattern of windows, so only the usual ones convert.
_USUAL = {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None}
MODELS = {
    "gemma3": Tiny(_GEMMA3, gguf=None, write=_write_gemma3, source="released"),
    "gemma3_usual": Tiny(_GEMMA3 | _USUAL, None, write=_write_gemma3, source="released"),
    "gemma4": _gemma4(_DENSE),
    "gemma4_moe": _gemma4(_DENSE | _EXPERTS | {"enable_moe_block": True}),
    "gemma4_e2b": _gemma4(_E2B),
}

"""Tiny models. Sizes that a loader could confuse all differ, and Hv / Hk is not Hk."""

_COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "eos_token_id": 0,
}
_HYBRID = _COMMON | {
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
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}

CONFIGS = {
    "llama": _COMMON | {"model_type": "llama", "rope_parameters": _SCALED | _LLAMA3},
    "qwen3": _COMMON
    | {
        "model_type": "qwen3",
        "rope_parameters": _SCALED | {"rope_type": "yarn"},
        "tie_word_embeddings": True,
    },
    "qwen3_5": _QWEN3_5 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3_next": _HYBRID | _EXPERTS | {"model_type": "qwen3_next"},
    # What GGUF cannot say: dense layers among the experts, and weights that do not sum to 1.
    "qwen3_next_mixed": _HYBRID
    | _EXPERTS
    | {
        "model_type": "qwen3_next",
        "num_hidden_layers": 4,
        "layer_types": ["full_attention", "linear_attention"] * 2,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": False,
    },
}
# Wide enough for blocks of 256. Every expert is chosen, since rounding would swap close ones.
WIDE = CONFIGS["qwen3_5_moe"] | {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 8,
    "num_experts": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 64,
}

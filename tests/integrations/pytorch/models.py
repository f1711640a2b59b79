"""Small transformers models with random weights, of each architecture that the patch knows."""

QWEN = "qwen3_5_text"
_COMMON = {"vocab_size": 128, "hidden_size": 64, "pad_token_id": 0, "eos_token_id": None}
_QWEN = _COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_DEEPSEEK = _COMMON | {
    "num_hidden_layers": 2,
    "layer_types": ["compressed_sparse_attention"] * 2,
    "mlp_layer_types": ["moe"] * 2,
    "num_attention_heads": 2,
    "head_dim": 64,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "sliding_window": 4,
    "hc_sinkhorn_iters": 2,
    "index_n_heads": 32,  # enough that no two scores are both zero
    "index_head_dim": 128,
    "index_topk": 3,
}
_CONFIGS = {
    "qwen3_5_text": _QWEN | {"intermediate_size": 64},
    "qwen3_5_moe_text": _QWEN | _EXPERTS,
    "qwen3_next": _QWEN | _EXPERTS,
    "deepseek_v4": _DEEPSEEK,
}
KINDS = tuple(_CONFIGS)


def build(kind, place, seed=0, **changes):
    """The weights are large, and the decay slow, so that the tokens depend on every state."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, initializer_range=0.15, **_CONFIGS[kind] | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            parameter.data.uniform_(-3, 0)
        elif name.endswith("linear_attn.norm.weight"):
            parameter.data.uniform_(0.5, 1.5)
    return model.to(place).eval()


def new_cache(model):
    from transformers import DynamicCache

    return DynamicCache(config=model.config)


def dispatches(place):
    import metalrt  # not at the top, since conftest.py loads this before the stand-in Metal

    return metalrt.device(place).counters.dispatches


def assert_close(result, expected, limit=1e-4):
    assert (result - expected).float().norm() <= limit * expected.float().norm()

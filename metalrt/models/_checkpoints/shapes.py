"""The tensors of a config, in the one form that every container is brought to.

The names are transformers', without `model.`. A norm's weight is its gain, with nothing to add.
"""

from metalrt.models._checkpoints.config import Config, DeltaSizes, ExpertSizes

Shape = tuple[int, ...]


def shapes(config: Config) -> dict[str, Shape]:
    width = config.width
    found: dict[str, Shape] = {"embed_tokens.weight": (config.vocabulary, width)}
    for i, (delta, feed_forward) in enumerate(config.layers):
        layer: dict[str, Shape] = {"input_layernorm.weight": (width,)}
        layer |= _delta(delta, width) if delta else _attention(config)
        layer["post_attention_layernorm.weight"] = (width,)
        if isinstance(feed_forward, ExpertSizes):
            layer |= _experts(feed_forward, width)
        else:
            layer |= _mlp("mlp", feed_forward, width)
        found |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
    found["norm.weight"] = (width,)
    if not config.tied:
        found["lm_head.weight"] = (config.vocabulary, width)
    return found


def _attention(config: Config) -> dict[str, Shape]:
    size, width = config.head_size, config.width
    queries, keys = config.heads * size, config.kv_heads * size
    found: dict[str, Shape] = {
        "self_attn.q_proj.weight": (2 * queries if config.hybrid else queries, width),
        "self_attn.k_proj.weight": (keys, width),
        "self_attn.v_proj.weight": (keys, width),
        "self_attn.o_proj.weight": (width, queries),
    }
    if config.architecture != "llama":
        found |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    return found


def _delta(delta: DeltaSizes, width: int) -> dict[str, Shape]:
    return {
        "linear_attn.in_proj_qkv.weight": (delta.channels, width),
        "linear_attn.in_proj_z.weight": (delta.values, width),
        "linear_attn.in_proj_b.weight": (delta.value_heads, width),
        "linear_attn.in_proj_a.weight": (delta.value_heads, width),
        "linear_attn.conv1d.weight": (delta.channels, delta.taps),
        "linear_attn.A_log": (delta.value_heads,),
        "linear_attn.dt_bias": (delta.value_heads,),
        "linear_attn.norm.weight": (delta.value_size,),
        "linear_attn.out_proj.weight": (width, delta.values),
    }


def _mlp(name: str, hidden: int, width: int, stack: Shape = ()) -> dict[str, Shape]:
    return {
        f"{name}.gate_proj.weight": (*stack, hidden, width),
        f"{name}.up_proj.weight": (*stack, hidden, width),
        f"{name}.down_proj.weight": (*stack, width, hidden),
    }


def _experts(experts: ExpertSizes, width: int) -> dict[str, Shape]:
    return {
        "mlp.gate.weight": (experts.total, width),
        **_mlp("mlp.switch_mlp", experts.hidden, width, (experts.total,)),
        **_mlp("mlp.shared_expert", experts.shared_hidden, width),
        "mlp.shared_expert_gate.weight": (1, width),
    }

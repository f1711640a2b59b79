"""SmolLM3, which is Llama with no RoPE in every fourth layer."""

from metalrt.models import _layers as layers


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    config = config.defaults(rope_theta=2e6, tie_word_embeddings=True, num_key_value_heads=4)
    s = layers.Sizes.read(config)
    rotation = layers.Rotation.read(config, weights, s.head_size)
    width, interval = config.size("intermediate_size"), config.size("no_rope_layer_interval", 4)
    # Despite its name, this has a 1 for each layer that does have RoPE.
    turns = config.items("no_rope_layers", int) or [(i + 1) % interval for i in range(s.layers)]
    if len(turns) < s.layers:
        config.refuse("no_rope_layers", f"have a number for each of {s.layers} layers")

    def block(w: layers.Weights, rope: int) -> layers.Block:
        norm = w.norm("input_layernorm", s.hidden)
        return layers.Block(
            layers.Attention(s, w / "self_attn", rotation if rope else None, norm),
            layers.MLP(s, w / "mlp", width, w.norm("post_attention_layernorm", s.hidden)),
        )

    blocks = [block(weights / "layers" / i, turns[i]) for i in range(s.layers)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("norm", s.hidden))


_GGUF = layers.GGUFNames("smollm3", {"no_rope_layers": "attention.rope_pattern"}, interleaved=True)
SMOLLM3 = layers.Architecture(("smollm3",), build, _GGUF)

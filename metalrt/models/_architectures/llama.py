"""Llama, and the many models of its shape, such as SmolLM2."""

from metalrt.models import _layers as layers


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    config.choice("num_experts", 0)  # GGUF calls Mixtral llama too
    s = layers.Sizes.read(config)
    rotation = layers.Rotation.read(config, weights, s.head_size)
    width = config.size("intermediate_size")

    def block(w: layers.Weights) -> layers.Block:
        return layers.Block(
            layers.Attention(s, w / "self_attn", rotation, w.norm("input_layernorm", s.hidden)),
            layers.MLP(s, w / "mlp", width, w.norm("post_attention_layernorm", s.hidden)),
        )

    blocks = [block(weights / "layers" / i) for i in range(s.layers)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("norm", s.hidden))


LLAMA = layers.Architecture(("llama",), build, layers.GGUFNames("llama", interleaved=True))

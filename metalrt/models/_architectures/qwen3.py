"""Qwen3, which is Llama with a norm on each head of q and k."""

from metalrt.models import _layers as layers


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    s = layers.Sizes.read(config.defaults(head_dim=128))
    rotation = layers.Rotation.read(config, weights, s.head_size)
    width = config.size("intermediate_size")

    def block(w: layers.Weights) -> layers.Block:
        norm = w.norm("input_layernorm", s.hidden)
        return layers.Block(
            layers.Attention(s, w / "self_attn", rotation, norm, head_norms=True),
            layers.MLP(s, w / "mlp", width, w.norm("post_attention_layernorm", s.hidden)),
        )

    blocks = [block(weights / "layers" / i) for i in range(s.layers)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("norm", s.hidden))


QWEN3 = layers.Architecture(("qwen3",), build, layers.GGUFNames("qwen3"))

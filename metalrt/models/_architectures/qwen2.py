"""Qwen2 and Qwen2.5, which are Llama with biases on q, k and v."""

from metalrt.models import _layers as layers


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    s = layers.Sizes.read(config)
    rotation = layers.Rotation.read(config, weights, s.head_size)
    width = config.size("intermediate_size")
    windows: list[int | None] = [None] * s.layers
    if config.choice("use_sliding_window", False, True):  # released configs give a window, unused
        first = config.size("max_window_layers", 28, least=0)
        windows = layers.windows(config, [i >= first for i in range(s.layers)], 4096)

    def block(w: layers.Weights, window: int | None) -> layers.Block:
        norm = w.norm("input_layernorm", s.hidden)
        return layers.Block(
            layers.Attention(s, w / "self_attn", rotation, norm, biases="qkv", window=window),
            layers.MLP(s, w / "mlp", width, w.norm("post_attention_layernorm", s.hidden)),
        )

    blocks = [block(weights / "layers" / i, window) for i, window in enumerate(windows)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("norm", s.hidden))


QWEN2 = layers.Architecture(("qwen2",), build, layers.GGUFNames("qwen2"))

"""Mistral, which is Llama with an optional sliding window. Most of its GGUF files say `llama`.

Ministral has the window in some layers only, and Mistral Small 3 holds the model beside its vision.
"""

from collections.abc import Mapping

from metalrt.models import _layers as layers


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    s = layers.Sizes.read(config.defaults(num_key_value_heads=8))
    rotation = layers.Rotation.read(config, weights, s.head_size)
    width = config.size("intermediate_size")
    windows = layers.windows(config, [True] * s.layers, 4096)

    def block(w: layers.Weights, window: int | None) -> layers.Block:
        norm = w.norm("input_layernorm", s.hidden)
        return layers.Block(
            layers.Attention(s, w / "self_attn", rotation, norm, window=window),
            layers.MLP(s, w / "mlp", width, w.norm("post_attention_layernorm", s.hidden)),
        )

    blocks = [block(weights / "layers" / i, window) for i, window in enumerate(windows)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("norm", s.hidden))


def _from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    """Ollama writes YaRN's bounds, under names of its own, even where there is no YaRN."""
    own.choice("rope.scaling.beta_fast", 0, 32)
    own.choice("rope.scaling.beta_slow", 0, 1)
    return {"sliding_window": None}


_GGUF = layers.GGUFNames("mistral3", interleaved=True, settings=_from_gguf)
MISTRAL = layers.Architecture(("mistral", "ministral", "mistral3"), build, _GGUF)

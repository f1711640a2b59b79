"""Qwen3 with a mixture of experts, none of them shared, in place of the MLP."""

from collections.abc import Mapping

from metalrt.models import _layers as layers


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    s = layers.Sizes.read(config)
    rotation = layers.Rotation.read(config, weights, s.head_size)
    normalize = config.choice("norm_topk_prob", False, True)
    dense, step = config.items("mlp_only_layers", int), config.size("decoder_sparse_step", 1)

    def block(w: layers.Weights, i: int) -> layers.Block:
        first, second = (w.norm(f"{x}_layernorm", s.hidden) for x in ("input", "post_attention"))
        return layers.Block(
            layers.Attention(s, w / "self_attn", rotation, first, head_norms=True),
            layers.MLP(s, w / "mlp", config.size("intermediate_size"), second)
            if i in dense or (i + 1) % step
            else layers.Experts(config, s, w / "mlp", second, normalize=normalize),
        )

    blocks = [block(weights / "layers" / i, i) for i in range(s.layers)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("norm", s.hidden))


def _from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    """Only Ollama says whether the weights are normalised. llama.cpp always does it."""
    return {"norm_topk_prob": own.choice("norm_top_k_prob", True, False)}


_GGUF = layers.GGUFNames("qwen3moe", settings=_from_gguf)
QWEN3_MOE = layers.Architecture(("qwen3_moe",), build, _GGUF)

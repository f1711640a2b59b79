"""An architecture from outside the package: IBM's Granite 3, which is Llama with four scales.

    python examples/granite.py "Why is the sky blue?"

It needs the `models` extra. docs/own-architecture.md explains the parts.
"""

import argparse

from metalrt import Buffer, models, ops
from metalrt.models import layers


class Block(layers.Block):
    def __init__(self, attention: layers.Attention, mlp: layers.MLP, scale: float) -> None:
        super().__init__(attention, mlp)
        self.scale = scale

    def __call__(self, x: Buffer, ctx: layers.Context) -> Buffer:
        for sublayer in self.sublayers:
            x = ops.add(x, sublayer(x, ctx), scale=self.scale)
        return x


class Granite(layers.Transformer):
    def __init__(self, config: layers.Settings, weights: layers.Weights) -> None:
        s = layers.Sizes.read(config)
        rotation = layers.Rotation.read(config, weights, s.head_size)
        width, scale = config.size("intermediate_size"), config.number("attention_multiplier", 1)

        def block(w: layers.Weights) -> Block:
            norm = w.norm("input_layernorm", s.hidden)
            attention = layers.Attention(s, w / "self_attn", rotation, norm, scale=scale)
            mlp = layers.MLP(s, w / "mlp", width, w.norm("post_attention_layernorm", s.hidden))
            return Block(attention, mlp, config.number("residual_multiplier", 1))

        blocks = [block(weights / "layers" / i) for i in range(s.layers)]
        # The logits' divisor goes into the gain of the last norm, where it costs nothing.
        gain = weights.values("norm.weight", s.hidden) / config.number("logits_scaling", 1)
        super().__init__(config, s, weights, blocks, weights.upload(gain))
        self.embedding_scale = config.number("embedding_multiplier", 1)

    def embed(self, tokens: Buffer) -> Buffer:
        return ops.multiply(super().embed(tokens), self.embedding_scale)


KEYS = {"attention_multiplier": "attention.scale", "embedding_multiplier": "embedding_scale"}
KEYS |= {"residual_multiplier": "residual_scale", "logits_scaling": "logit_scale"}
GRANITE = layers.Architecture(
    ("granite",), Granite, layers.GGUFNames("granite", KEYS, interleaved=True)
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="ibm-granite/granite-3.3-2b-instruct")
    parser.add_argument("--quantize", choices=("Q8_0", "Q4_0"))
    options = parser.parse_args()
    model = models.load(options.model, quantize=options.quantize, architecture=GRANITE)
    for text in model.generate(options.prompt, max_tokens=200):
        print(text, end="", flush=True)
    print()

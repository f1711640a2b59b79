"""gpt-oss: experts with a clamped activation, attention sinks, and biases everywhere.

Every other layer has a sliding window. The experts are released in MXFP4.
"""

import dataclasses
from collections.abc import Mapping

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._checkpoints.gguf_settings import ROPE_KEYS
from metalrt.models._layers.feed_forward import router

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class Experts:
    """The softmax is over the chosen experts alone."""

    caches = ()

    def __init__(
        self, config: layers.Settings, s: layers.Sizes, w: layers.Weights, norm: Buffer
    ) -> None:
        count = config.size("num_local_experts" if "num_local_experts" in config else "num_experts")
        self.k = config.size("num_experts_per_tok", most=count)
        self.norm, self.eps, self.limit = norm, s.eps, config.number("swiglu_limit", 7)
        self.router = router(w, "router", count, s.hidden)
        self.router_bias = w.array("router.bias", count)
        w, width = w / "experts", config.size("intermediate_size")

        def stack(name: str, rows: int, columns: int) -> layers.Tensor:
            if name in w:  # transformers' floats, which have no suffix, have their inputs first
                return w.tensor(name, count, columns, rows).transposed()
            return w.tensor(f"{name}.weight", count, rows, columns)

        if "gate_up_proj.bias" in w:  # transformers has the rows of gate and up by turns
            both = stack("gate_up_proj", 2 * width, s.hidden)
            bias = w.values("gate_up_proj.bias", count, 2 * width)
            halves = [(both.rows(slice(i, None, 2)), bias[:, i::2]) for i in (0, 1)]
        else:
            halves = [
                (stack(name, width, s.hidden), w.values(f"{name}.bias", count, width))
                for name in ("gate_proj", "up_proj")
            ]
        down = stack("down_proj", s.hidden, width), w.values("down_proj.bias", count, s.hidden)
        self.stacks = [w.pack(tensor, share=self.k / count) for tensor, _ in (*halves, down)]
        self.biases = w.upload(halves[0][1]), w.upload(halves[1][1]), w.upload(down[1])

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        return layers.on(x, ops.moe)(
            x,
            self.router,
            *self.stacks,
            k=self.k,
            router_bias=self.router_bias,
            activation="clamped_silu",
            limit=self.limit,
            biases=self.biases,
            norm=self.norm,
            eps=self.eps,
            residual=residual,
        )


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    config = config.defaults(head_dim=64, rms_norm_eps=1e-5, rope_theta=150000.0)
    config = config.defaults(rope_parameters=_YARN)
    config.choice("attention_bias", True)
    config.choice("swiglu_alpha", 1.702)
    s = layers.Sizes.read(config)
    rotation = layers.Rotation.read(config, weights, s.head_size)
    windows = layers.windows(config, [i % 2 == 0 for i in range(s.layers)], 128)

    def block(w: layers.Weights, window: int | None) -> layers.Block:
        first, second = (w.norm(f"{x}_layernorm", s.hidden) for x in ("input", "post_attention"))
        attention = layers.Attention(
            s, w / "self_attn", rotation, first, biases="all", window=window
        )
        attention.options["sinks"] = w.array("self_attn.sinks", s.heads)
        return layers.Block(attention, Experts(config, s, w / "mlp", second))

    blocks = [block(weights / "layers" / i, window) for i, window in enumerate(windows)]
    return layers.Transformer(config, s, weights, blocks, weights.norm("norm", s.hidden))


def _from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    """Ollama does not say that the scaling is YaRN, and older files lack `truncate`."""
    own.choice("rope.scaling.type", "yarn")
    given = {key: own.get(name) for key, name in ROPE_KEYS.items() if name in own}
    rope = {key: value for key, value in given.items() if value}  # Ollama writes 0 for unknown
    return {"rope_parameters": _YARN | rope}


_GGUF = layers.GGUFNames(
    "gpt-oss",
    keys={"sliding_window": "attention.sliding_window"},
    tensors={  # the second names are Ollama's
        "post_attention_layernorm": ("post_attention_norm", "ffn_norm"),
        "self_attn.o_proj": ("attn_output", "attn_out"),
        "self_attn.sinks": ("attn_sinks.weight", "attn_sinks"),
        "mlp.router": "ffn_gate_inp",
    },
    settings=_from_gguf,
)
FROM_OLLAMA = layers.Architecture(("gpt_oss",), build, dataclasses.replace(_GGUF, name="gptoss"))
GPT_OSS = layers.Architecture(("gpt_oss",), build, _GGUF)

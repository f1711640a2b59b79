"""Qwen3.5 and Qwen3-Next: most layers mix by Gated DeltaNet, and the rest by gated attention.

The larger models have experts, one of them shared, in place of the MLP.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._drafters.mtp import Predicting
from metalrt.models._layers.attention import in_turn
from metalrt.ops._gdn.layer import Gate

LINEAR = "linear_attention"
_MAX_HEAD_SIZE = 256


class GatedDeltaNet:
    """One product gives qkv | z | b | a, and `ops.gdn_layer` does the rest."""

    def __init__(
        self,
        config: layers.Settings,
        s: layers.Sizes,
        w: layers.Weights,
        norm: Buffer | None,
        gate: Gate = "silu",
    ) -> None:
        key_heads, heads = (config.size(f"linear_num_{x}_heads") for x in ("key", "value"))
        key_size = config.size("linear_key_head_dim", most=_MAX_HEAD_SIZE)
        value_size = config.size("linear_value_head_dim", most=_MAX_HEAD_SIZE)
        taps = config.choice("linear_conv_kernel_dim", 4, 3, 2)
        if heads % key_heads:
            config.refuse("linear_num_key_heads", f"divide the {heads} value heads")
        keys, values = key_heads * key_size, heads * value_size
        self.heads, self.channels = heads, 2 * keys + values
        tiled = config.choice("gguf_tiled_heads", False, True)
        self.head_map: Literal["grouped", "tiled"] = "tiled" if tiled else "grouped"

        qkvz = {"in_proj_qkv": self.channels, "in_proj_z": values}
        ba = {"in_proj_b": heads, "in_proj_a": heads}
        for name, rows, pieces in ("qkvz", qkvz, [keys, keys, values, values]), ("ba", ba, None):
            shape = sum(rows.values()), s.hidden
            w.split(f"in_proj_{name}", shape, **_by_key_head(rows, pieces, key_heads))
            w.split(f"joined_{name}", shape, **in_turn(rows))
        self.inputs = layers.Linear(w.matrix(s.hidden, **qkvz, **ba), None, norm, s.eps)
        # Only a float32 checkpoint needs float32 products, which cost six 16-bit ones.
        exact = w.cache_dtype(w.tensor("out_proj.weight", s.hidden, values)) == "float32"
        self.matrix_dtype: Literal["float16"] | None = None if exact else "float16"
        self.weights = ops.GDNWeights(
            w.array("conv1d.weight", self.channels, taps),
            w.upload(_log_rates(w, heads)),
            w.array("dt_bias", heads),
            w.array("norm.weight", value_size),  # the one gain that has no 1 to add
            s.eps,
            gate,
        )
        self.out = layers.Linear(w.matrix(values, out_proj=s.hidden))
        self.caches = (
            layers.State((self.channels, taps)),
            layers.State((heads, key_size, value_size)),
        )

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        rows, heads, projected = x.shape[:2], self.heads, self.inputs(x)
        qkv = projected[..., : self.channels]
        z = projected[..., self.channels : -2 * heads].reshape(*rows, heads, -1)
        b, a = projected[..., -2 * heads : -heads], projected[..., -heads:]
        op = partial(
            layers.on(x, ops.gdn_layer),
            head_map=self.head_map,
            method="auto" if ctx.method == "auto" else "recurrent",
            matrix_dtype=self.matrix_dtype,
        )
        y = ctx.recur(
            lambda z, qkv, a, b, *states, **rest: op(qkv, z, a, b, self.weights, *states, **rest),
            (z, qkv, a, b),
            self.caches,
        )
        return self.out(y.reshape(*rows, -1), residual)


def _by_key_head(
    rows: Mapping[str, int], pieces: list[int] | None, key_heads: int
) -> dict[str, np.ndarray]:
    """Qwen3-Next's fused matrices have each key head's share of all the `pieces` in turn."""
    by_head = np.arange(sum(rows.values())).reshape(key_heads, -1)
    by_piece = np.split(by_head, np.cumsum((pieces or [*rows.values()])[:-1]) // key_heads, axis=1)
    order = np.concatenate([piece.ravel() for piece in by_piece])
    return {name: order[part] for name, part in in_turn(rows).items()}


def _log_rates(w: layers.Weights, heads: int) -> np.ndarray:
    stored = w.values("A_log", heads)
    if w.container != "gguf":
        return stored
    if (stored > 0).any():  # GGUF holds -exp(A_log)
        raise w.error("A_log", "must not be positive")
    return np.asarray(np.log(np.maximum(-stored, np.finfo(np.float32).tiny)))


def layer_kinds(
    config: layers.Settings, count: int, full: Sequence[str] = (layers.FULL,)
) -> Sequence[str]:
    """`full` has the names that a layer of attention may go by."""
    interval = config.size("full_attention_interval", 4)
    usual = [LINEAR if (i + 1) % interval else layers.FULL for i in range(count)]
    return layers.layer_types(config, (*full, LINEAR), usual)


def with_true_gains(
    config: layers.Settings, weights: layers.Weights, kinds: Sequence[str]
) -> layers.Weights:
    """The norms multiply by 1 + weight, and converters add that 1.

    The only sure sign of mlx-lm's work is that it also turns the conv from [C, 1, W] to [C, W, 1].
    """
    if weights.container != "safetensors":
        return weights
    if LINEAR not in kinds:
        config.refuse("layer_types", "name a recurrent layer")
    conv = weights.shape(f"layers.{kinds.index(LINEAR)}.linear_attn.conv1d.weight") or ()
    return weights.with_gain_offset(conv[-1:] != (1,))


def feed_forward(
    config: layers.Settings, s: layers.Sizes, w: layers.Weights, norm: Buffer | None, layer: int
) -> layers.MLP | layers.Experts:
    kind = config.get("model_type")
    sparse, normalize = kind == "qwen3_5_moe", True
    if kind == "qwen3_next" and layer not in config.items("mlp_only_layers", int):
        sparse = (layer + 1) % config.size("decoder_sparse_step", 1) == 0
        normalize = config.choice("norm_topk_prob", True, False)
    if sparse:
        return layers.Experts(config, s, w, norm, normalize=normalize, shared=True)
    return layers.MLP(s, w, config.size("intermediate_size"), norm)


def build(config: layers.Settings, weights: layers.Weights) -> layers.Transformer:
    s = layers.Sizes.read(config.defaults(head_dim=256))
    rotation = layers.Rotation.read(config, weights, s.head_size, share=0.25)
    kinds = layer_kinds(config, s.layers)
    weights = with_true_gains(config, weights, kinds)

    def block(w: layers.Weights, i: int) -> layers.Block:
        norm = w.norm("input_layernorm", s.hidden)
        return layers.Block(
            GatedDeltaNet(config, s, w / "linear_attn", norm)
            if i < s.layers and kinds[i] == LINEAR
            else layers.Attention(s, w / "self_attn", rotation, norm, head_norms=True, gated=True),
            feed_forward(config, s, w / "mlp", w.norm("post_attention_layernorm", s.hidden), i),
        )

    blocks = [block(weights / "layers" / i, i) for i in range(s.layers)]
    norm = weights.norm("norm", s.hidden)
    return Predicting(config, s, weights, blocks, norm, lambda w: block(w, s.layers))


def from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    count = own.size("block_count") - own.size("nextn_predict_layers", 0, least=0)
    # Ollama's converter calls Qwen3-Next qwen35moe too.
    is_next = any(name.endswith(".ssm_ba.weight") for name in shapes)
    values: dict[str, object] = {
        "linear_value_head_dim": own.size("ssm.inner_size") // own.size("ssm.time_step_rank"),
        "mlp_only_layers": [i for i in range(count) if f"blk.{i}.ffn_up.weight" in shapes],
        # llama.cpp's converter reorders the value heads of Qwen3.5.
        "gguf_tiled_heads": own.choice("ssm.v_head_reordered", not is_next, True, False),
    }
    if recurrent := own.items("attention.recurrent_layers", int)[:count]:
        values["layer_types"] = [LINEAR if x else layers.FULL for x in recurrent]
    return values | {"model_type": "qwen3_next"} if is_next else values


GGUF = layers.GGUFNames(
    "qwen35",
    keys={
        "full_attention_interval": "full_attention_interval",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "linear_key_head_dim": "ssm.state_size",
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "norm_topk_prob": "norm_top_k_prob",
    },
    tensors={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.joined_qkvz": "attn_qkv_gate",
        "linear_attn.joined_ba": "ssm_beta_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    },
    settings=from_gguf,
)
DENSE = layers.Architecture(("qwen3_5",), build, GGUF)
MOE = layers.Architecture(("qwen3_5_moe",), build, dataclasses.replace(GGUF, name="qwen35moe"))
NEXT = layers.Architecture(("qwen3_next",), build, dataclasses.replace(GGUF, name="qwen3next"))

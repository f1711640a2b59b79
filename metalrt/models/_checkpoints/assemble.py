"""Packs a checkpoint's tensors onto a device, one at a time, and makes its layers."""

import math

import numpy as np

from metalrt import AllocationError, Buffer, Device, ops
from metalrt.models._architectures.llama import MLP, Attention, Transformer
from metalrt.models._architectures.qwen3_5 import GatedAttention, GatedDeltaNet
from metalrt.models._architectures.qwen3_5_moe import Experts
from metalrt.models._checkpoints.config import DeltaSizes, ExpertSizes
from metalrt.models._checkpoints.tensors import FLOATS, Checkpoint
from metalrt.models._context import Paged, State
from metalrt.ops._linear.sources import GGUF_TYPES

_ROUTER = "mlp.gate.weight"


def assemble(
    checkpoint: Checkpoint, device: Device, quantize: str | None, source: str
) -> Transformer:
    config, parts = checkpoint.config, Parts(checkpoint, device, quantize)
    parts.check(source)
    table = parts.weight("embed_tokens")
    output = parts.weight("lm_head") if "lm_head.weight" in checkpoint.tensors else table
    layers = [
        (
            parts.delta_net(f"layers.{i}", delta) if delta else parts.attention(f"layers.{i}"),
            parts.feed_forward(f"layers.{i}", feed_forward),
        )
        for i, (delta, feed_forward) in enumerate(config.layers)
    ]
    norm = parts.floats("norm.weight")
    return Transformer(
        device=device,
        vocabulary=config.vocabulary,
        width=config.width,
        depth=len(layers),
        context=config.context,
        nbytes=parts.nbytes,
        token_bytes=parts.nbytes - parts.idle_bytes - (0 if output is table else table.nbytes),
        table=table,
        layers=layers,
        norm=norm,
        eps=config.eps,
        output=output,
    )


class Parts:
    """Puts tensors on a device, and counts their bytes."""

    def __init__(self, checkpoint: Checkpoint, device: Device, quantize: str | None) -> None:
        self.config, self.tensors = checkpoint.config, checkpoint.tensors
        self.device, self.quantize = device, quantize
        self.nbytes = 0
        self.idle_bytes = 0  # those of the experts that a token does not choose

    def check(self, source: str) -> None:
        """Refuses what cannot be packed. `source` names the checkpoint in errors."""
        quantised = ", ".join(sorted({x.format for x in self.tensors.values()} - FLOATS.keys()))
        if self.quantize and quantised:
            raise ValueError(f"{source}: quantize needs float weights, but these are {quantised}")
        needed = sum(map(self.size, self.tensors))
        memory = self.device._context.facts()["memory_bytes"]
        if needed > memory:
            raise AllocationError(
                f"{source}: the weights take {needed / 1e9:,.2f} GB, and {self.device.name} has "
                f"{memory / 1e9:,.2f} GB"
            )

    def target(self, name: str) -> str | None:
        """What `quantize` makes of a tensor. A router's errors would swap experts."""
        shape = self.tensors[name].shape
        wanted = self.quantize and len(shape) > 1 and not name.endswith(_ROUTER)
        return self.quantize if wanted and shape[-1] % 32 == 0 else None

    def size(self, name: str) -> int:
        tensor, block = self.tensors[name], GGUF_TYPES.get(self.target(name) or "")
        return math.prod(tensor.shape) // block.weights * block.nbytes if block else tensor.nbytes

    def weight(self, *modules: str) -> ops.Weight:
        """Several are joined, as by `Weight.join`, but packed straight into their places."""
        names = [f"{module}.weight" for module in modules]
        sources = [self.tensors[name].source(self.target(name)) for name in names]
        weight = ops.Weight._pack(sources, self.device)
        self.nbytes += weight.nbytes
        return weight

    def floats(self, name: str) -> Buffer:
        """float32, like the activations: the fastest kernels want the two alike."""
        return self.upload(self.tensors[name].floats())

    def upload(self, values: np.ndarray) -> Buffer:
        buffer = self.device.array(values, "float32", storage="local")
        self.nbytes += buffer.nbytes
        return buffer

    def attention(self, layer: str) -> Attention:
        config, own = self.config, f"{layer}.self_attn"
        frequencies, scale, interleaved = config.rotation
        q_norm, k_norm = (
            self.floats(name) if name in self.tensors else None
            for name in (f"{own}.q_norm.weight", f"{own}.k_norm.weight")
        )
        exact = self.tensors[f"{own}.k_proj.weight"].format == "F32" and not self.quantize
        entry = (config.kv_heads, config.head_size), "float32" if exact else "float16"
        return (GatedAttention if config.hybrid else Attention)(
            norm=self.floats(f"{layer}.input_layernorm.weight"),
            eps=config.eps,
            qkv=self.weight(f"{own}.q_proj", f"{own}.k_proj", f"{own}.v_proj"),
            rope=ops.Rope(self.upload(frequencies), interleaved, scale, q_norm, k_norm, config.eps),
            out=self.weight(f"{own}.o_proj"),
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            caches=(Paged(*entry), Paged(*entry)),
        )

    def delta_net(self, layer: str, sizes: DeltaSizes) -> GatedDeltaNet:
        own, eps = f"{layer}.linear_attn", self.config.eps
        small = ("conv1d.weight", "A_log", "dt_bias", "norm.weight")
        conv, a_log, dt_bias, gain = (self.floats(f"{own}.{name}") for name in small)
        return GatedDeltaNet(
            norm=self.floats(f"{layer}.input_layernorm.weight"),
            eps=eps,
            inputs=self.weight(*(f"{own}.in_proj_{part}" for part in ("qkv", "z", "b", "a"))),
            weights=ops.GDNWeights(conv, a_log, dt_bias, gain, eps),
            out=self.weight(f"{own}.out_proj"),
            state_shape=(sizes.value_heads, sizes.key_size, sizes.value_size),
            head_map=sizes.head_map,
            caches=(
                State(conv.shape),
                State((sizes.value_heads, sizes.key_size, sizes.value_size)),
            ),
        )

    def mlp(self, module: str) -> tuple[ops.Weight, ops.Weight, ops.Weight]:
        gate, up, down = (self.weight(f"{module}.{part}_proj") for part in ("gate", "up", "down"))
        return gate, up, down

    def feed_forward(self, layer: str, sizes: int | ExpertSizes) -> MLP | Experts:
        own, eps = f"{layer}.mlp", self.config.eps
        norm = self.floats(f"{layer}.post_attention_layernorm.weight")
        if not isinstance(sizes, ExpertSizes):
            return MLP(norm, eps, *self.mlp(own))
        vector = self.floats(f"{own}.shared_expert_gate.weight").reshape(-1)
        gate, up, down = self.mlp(f"{own}.switch_mlp")
        each = (gate.nbytes + up.nbytes + down.nbytes) // sizes.total
        self.idle_bytes += each * (sizes.total - sizes.chosen)
        return Experts(
            norm,
            eps,
            self.weight(f"{own}.gate"),
            gate,
            up,
            down,
            shared=(*self.mlp(f"{own}.shared_expert"), vector),
            k=sizes.chosen,
            normalize=sizes.normalize,
        )

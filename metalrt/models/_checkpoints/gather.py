"""Collects a config's tensors from a container, and takes apart those that it stores as one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from metalrt.models._checkpoints.config import Config, DeltaSizes
from metalrt.models._checkpoints.shapes import Shape, shapes
from metalrt.models._checkpoints.tensors import Tensor

QKV = ("self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight")
QKVZ = ("linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight")
BA = ("linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight")
GATE_UP = ("mlp.switch_mlp.gate_proj.weight", "mlp.switch_mlp.up_proj.weight")


class Fusion(NamedTuple):
    """A layer's tensor that has the rows of its `parts` in turn, or does so for each key head."""

    parts: Sequence[str]
    by_key_head: bool = False


class Container(Protocol):
    """It is asked for the names in `shapes`, and for those of its `fusions` in each layer."""

    @property
    def fusions(self) -> Mapping[str, Fusion]: ...

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: Shape) -> Tensor: ...


def gather(config: Config, container: Container) -> dict[str, Tensor]:
    wanted, tensors = shapes(config), dict[str, Tensor]()
    for i, layer in enumerate(config.layers):
        for name, fusion in container.fusions.items():
            parts = [f"layers.{i}.{part}" for part in fusion.parts]
            if parts[0] in wanted and f"layers.{i}.{name}" in container:
                *stack, _, width = wanted[parts[0]]
                counts = [wanted[part][-2] for part in parts]
                whole = container.take(f"layers.{i}.{name}", (*stack, sum(counts), width))
                rows = _rows(fusion, counts, layer.delta)
                tensors.update(zip(parts, map(whole.rows, rows), strict=True))
    for name, shape in wanted.items():
        if name not in tensors:
            tensors[name] = container.take(name, shape)
    return tensors


def _rows(
    fusion: Fusion, counts: list[int], delta: DeltaSizes | None
) -> Sequence[slice | np.ndarray]:
    ends = np.cumsum(counts)
    if not (fusion.by_key_head and delta):
        return [slice(end - count, end) for count, end in zip(counts, ends, strict=True)]
    keys = delta.key_heads * delta.key_size
    pieces = [keys, keys, delta.values, delta.values] if fusion.parts == QKVZ else counts
    by_head = np.arange(ends[-1]).reshape(delta.key_heads, -1)
    by_piece = np.split(by_head, np.cumsum(pieces[:-1]) // delta.key_heads, axis=1)
    return np.split(np.concatenate([piece.ravel() for piece in by_piece]), ends[:-1])

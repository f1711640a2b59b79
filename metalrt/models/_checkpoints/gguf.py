"""GGUF files, as llama.cpp and Ollama write them."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from metalrt.models._checkpoints import gguf_settings
from metalrt.models._checkpoints.gather import BA, GATE_UP, QKV, QKVZ, Fusion, gather
from metalrt.models._checkpoints.shapes import Shape
from metalrt.models._checkpoints.tensors import (
    FLOATS,
    Checkpoint,
    Inventory,
    Stored,
    Tensor,
    map_file,
)
from metalrt.models._gguf import Header, read_header
from metalrt.models._source import split_parts
from metalrt.ops._linear.sources import GGUF_TYPES

# ggml's types by number, with a dash where one was withdrawn.
_TYPE_NAMES = """F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS
    IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0
    - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3"""
_TYPES = {number: name for number, name in enumerate(_TYPE_NAMES.split()) if name != "-"}
_SKIPPED = re.compile(r"(v|mm|mtp)\.")
_BLOCK = re.compile(r"blk\.(\d{1,4})\.")
_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{ours}{part}_proj": f"ffn_{part}{theirs}"
        for ours, theirs in (("", ""), ("switch_mlp.", "_exps"), ("shared_expert.", "_shexp"))
        for part in ("gate", "up", "down")
    },
}


def read_gguf(path: Path) -> Checkpoint:
    headers = _headers(path)
    architecture, own = gguf_settings.own_settings(headers[0])
    # The blocks after the last layer predict further tokens.
    unused = range(gguf_settings.layer_count(own), own.size("block_count"))
    inventory = Inventory(path)
    for header in headers:
        for name, stored in _stored(header):
            block = _BLOCK.match(name)
            if not (_SKIPPED.match(name) or (block and int(block[1]) in unused)):
                # Ollama leaves out this one's suffix.
                inventory.add(f"{name}.bias" if name.endswith(".ssm_dt") else name, stored)

    config = gguf_settings.gguf_config(architecture, own, inventory)
    tensors = gather(config, _GGUF(inventory, config.hybrid))
    if "rope_freqs.weight" in inventory:
        frequencies = config.rotation.frequencies
        divisors = inventory.take("rope_freqs.weight", frequencies.shape, list(FLOATS)).floats()
        if not (divisors > 0).all():
            raise inventory.error("rope_freqs.weight", "must be positive")
        config = config._replace(
            rotation=config.rotation._replace(frequencies=frequencies / divisors)
        )
    inventory.finish()
    return Checkpoint(config, tensors, *gguf_settings.generation_settings(headers[0]))


def _headers(path: Path) -> list[Header]:
    headers = [read_header(path)]
    count = headers[0].metadata.get("split.count") or 1
    if count == 1:
        return headers
    parts = [path.with_name(name) for name in split_parts(path.name)]
    if count != len(parts):
        raise ValueError(
            f"{path}: this is one file of {count}, which must be named like "
            "NAME-00001-of-00002.gguf"
        )
    for part in parts[1:]:
        if not part.exists():
            raise ValueError(f"{part}: this file of the split set is missing")
        headers.append(read_header(part))
    return headers


def _stored(header: Header) -> Iterator[tuple[str, Stored]]:
    """Tensors follow each other with only padding between, which shows a damaged type or shape."""
    path, data = header.path, map_file(header.path)
    entries = sorted(header.tensors.items(), key=lambda item: item[1].offset)
    following = [entry.offset for _, entry in entries[1:]]
    for (name, (shape, number, start)), after in zip(entries, [*following, None], strict=False):
        kind, end = _TYPES.get(number, f"number {number}"), start
        if block := GGUF_TYPES.get(kind):
            if not shape or shape[-1] % block.weights:
                raise ValueError(f"{path}: tensor {name} cannot be {kind} of shape {list(shape)}")
            end += math.prod(shape) // block.weights * block.nbytes
            if end > len(data):
                raise ValueError(
                    f"{path}: truncated: it has {len(data)} bytes, and tensor {name} ends at {end}"
                )
            if after is not None and not 0 <= after - end < header.alignment:
                raise ValueError(
                    f"{path}: damaged: tensor {name} does not end where the next starts"
                )
        yield name, Stored(path, shape, kind, data[start:end])


class _GGUF:
    fusions: ClassVar[Mapping[str, Fusion]] = {
        "attn_qkv.weight": Fusion(QKV),
        "attn_qkv_gate.weight": Fusion(QKVZ),
        "ssm_in.weight": Fusion(QKVZ, by_key_head=True),
        "ssm_beta_alpha.weight": Fusion(BA),
        "ssm_ba.weight": Fusion(BA, by_key_head=True),
        "ffn_gate_up_exps.weight": Fusion(GATE_UP),
    }

    def __init__(self, inventory: Inventory, hybrid: bool) -> None:
        self.inventory = inventory
        second_norm = "post_attention_norm" if hybrid else "ffn_norm"
        self.modules = _MODULES | {"post_attention_layernorm": second_norm}

    def _name(self, name: str) -> str:
        layer = _LAYER.match(name)
        block, rest = (f"blk.{layer[1]}.", layer[2]) if layer else ("", name)
        module, suffix, _ = rest.partition(".weight")
        return block + self.modules.get(module, module) + suffix

    def __contains__(self, name: str) -> bool:
        return self._name(name) in self.inventory

    def take(self, name: str, shape: Shape) -> Tensor:
        name = self._name(name)
        if name.endswith("ffn_gate_inp_shexp.weight") and len(self.inventory.peek(name).shape) == 1:
            shape = shape[1:]
        tensor = self.inventory.take(name, shape, list(GGUF_TYPES))
        if not name.endswith(".ssm_a"):
            return tensor
        rates = -tensor.floats()  # it holds -exp(A_log)
        if not (rates >= 0).all():
            raise self.inventory.error(name, "must not be positive")
        return Tensor.of(np.log(np.maximum(rates, np.finfo(np.float32).tiny)))

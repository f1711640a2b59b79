"""GGUF files, as llama.cpp and Ollama write them."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from metalrt.models._checkpoints import gguf_settings
from metalrt.models._checkpoints.architecture import Architecture, Checkpoint, GGUFNames
from metalrt.models._checkpoints.tensors import (
    SPLIT_MXFP4,
    File,
    Inventory,
    Shape,
    Stored,
    Tensor,
    stacked_experts,
)
from metalrt.models._gguf import Header, read_header
from metalrt.models._hub import split_parts
from metalrt.ops._linear.sources import GGUF_TYPES

# ggml's types by number, with a dash where one was withdrawn.
_TYPE_NAMES = """F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS
    IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0
    - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3"""
_TYPES = {number: name for number, name in enumerate(_TYPE_NAMES.split()) if name != "-"}
# Ollama's first files of gpt-oss have MXFP4 as type 4, with a block's codes in transformers' order.
_TYPES[4] = _FIRST_MXFP4 = "Ollama's MXFP4"
_BLOCKS = GGUF_TYPES | {_FIRST_MXFP4: GGUF_TYPES["MXFP4"]}
# Other modalities, and multi-token prediction.
_SPARE = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.")
_BLOCK = re.compile(r"blk\.(\d{1,4})\.")
_NAME = re.compile(r"((?:mtp\.)?layers\.\d+\.|)(.*?)(\.weight|\.bias|)")
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{ours}{part}_proj": f"ffn_{part}{theirs}"
        for ours, theirs in (("", ""), ("experts.", "_exps"), ("shared_expert.", "_shexp"))
        for part in ("gate", "up", "down", "gate_up")
    },
}


def read_gguf(path: Path, known: Sequence[Architecture]) -> Checkpoint:
    headers = _headers(path)
    architecture, names, own = gguf_settings.own_settings(headers[0], known)
    layers, blocks = gguf_settings.layer_count(own), own.size("block_count")

    def spare(name: str) -> object:
        block = _BLOCK.match(name)  # those after the last layer predict further tokens
        return _SPARE.match(name) or (block and layers <= int(block[1]) < blocks)

    inventory = Inventory(path, spare)
    for header in headers:
        for name, stored in _stored(header):
            inventory.add(name, stored)
    config = gguf_settings.gguf_config(architecture, names, own, inventory)
    generation = gguf_settings.generation_settings(headers[0])
    return Checkpoint(architecture, config, _GGUF(inventory, names), *generation, headers[0])


def gguf_names(name: str, names: GGUFNames) -> list[str]:
    """What GGUF may call one of transformers' tensors. A module in no table keeps its name."""
    parts = _NAME.fullmatch(name)
    assert parts
    layer, module, suffix = parts.groups()
    theirs = names.tensors.get(module) or _MODULES.get(module, module)
    block = re.sub("^layers", "blk", layer)  # Ollama's first files keep `mtp.layers`
    return [block + x + suffix for x in ([theirs] if isinstance(theirs, str) else theirs)]


class _GGUF:
    """A `Container`."""

    kind: Literal["safetensors", "gguf", "random"] = "gguf"

    def __init__(self, inventory: Inventory, names: GGUFNames) -> None:
        self.path, self._inventory, self._names = inventory.path, inventory, names
        self.check_untaken = inventory.check_untaken

    def _name(self, name: str) -> str:
        """Ollama leaves out the suffix of a tensor that has none in transformers."""
        known = gguf_names(name, self._names)
        bare = known[0].rpartition(".")[0]
        return next((x for x in (*known, bare) if x in self._inventory), known[0])

    def shape(self, name: str) -> Shape | None:
        return self._inventory.shape(self._name(name))

    def error(self, name: str, cause: str) -> ValueError:
        return self._inventory.error(self._name(name), cause)

    def take(self, name: str, shape: Shape, types: Sequence[str] = ()) -> Tensor:
        if ".experts." in name and name.replace(".experts.", ".experts.0.") in self._inventory:
            return stacked_experts(self, name, shape)
        name = self._name(name)
        if types or self._inventory.peek(name).type != _FIRST_MXFP4:
            return self._inventory.take(name, shape, types or list(GGUF_TYPES))
        stored = self._inventory.take(name, shape, [_FIRST_MXFP4])

        def read(part: slice) -> list[np.ndarray]:
            (rows,), exponents = stored.read(part), np.s_[:: GGUF_TYPES["MXFP4"].nbytes]
            return [np.delete(rows, exponents, axis=-1), rows[..., exponents]]

        return Tensor(shape, SPLIT_MXFP4, read)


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
    path, file = header.path, File(header.path)
    entries = sorted(header.tensors.items(), key=lambda item: item[1].offset)
    following = [entry.offset for _, entry in entries[1:]]
    for (name, (shape, number, start)), after in zip(entries, [*following, None], strict=False):
        kind, end = _TYPES.get(number, f"number {number}"), start
        if block := _BLOCKS.get(kind):
            if not shape or shape[-1] % block.weights:
                raise ValueError(f"{path}: tensor {name} cannot be {kind} of shape {list(shape)}")
            end += math.prod(shape) // block.weights * block.nbytes
            if end > file.size:
                raise ValueError(
                    f"{path}: truncated: it has {file.size} bytes, and tensor {name} ends at {end}"
                )
            if after is not None and not 0 <= after - end < header.alignment:
                raise ValueError(
                    f"{path}: damaged: tensor {name} does not end where the next starts"
                )
        yield name, Stored(file, shape, kind, start, end - start)

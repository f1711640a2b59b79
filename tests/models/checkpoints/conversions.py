"""Converts the tiny models with mlx-lm and llama.cpp.

Beside each quantised form lies its twin, "exact-FORM": the same weights as float32.
"""

import json
import shutil
import sys

import mlx.core as mx
import mlx_lm

from tests.models import checkpoints
from tests.models.checkpoints import editing, llama_cpp
from tests.models.checkpoints.configs import MODELS


def _choose_all_experts(config):
    """Rounding would swap experts that are nearly tied."""
    text = config.get("text_config", config)
    if count := text.get("num_experts") or text.get("num_local_experts"):
        chosen = text.keys() & {"num_experts_per_tok", "experts_per_token", "top_k_experts"}
        text |= dict.fromkeys(chosen, count)


def _mlx(source, folder, bits, group):
    mlx_lm.convert(str(source), str(folder / "mlx"))
    target = folder / "mlx-quantised"
    options = {"quantize": True, "q_bits": bits, "q_group_size": group, "dtype": "bfloat16"}
    mlx_lm.convert(str(source), str(target), **options)
    config = json.loads((target / "config.json").read_text())
    _choose_all_experts(config)
    (target / "config.json").write_text(json.dumps(config))

    twin = shutil.copytree(target, folder / "exact-mlx-quantised")
    stored = mx.load(str(target / "model.safetensors"))
    tensors = {k: v if v.dtype == mx.uint32 else v.astype(mx.float32) for k, v in stored.items()}
    for module in [key.removesuffix(".scales") for key in stored if key.endswith(".scales")]:
        own = config["quantization"].get(module, config["quantization"])
        parts = [tensors.pop(f"{module}.{part}") for part in ("weight", "scales", "biases")]
        tensors[f"{module}.weight"] = mx.dequantize(*parts, own["group_size"], own["bits"])
    mx.save_safetensors(str(twin / "model.safetensors"), tensors)


def dequantize(path):
    import gguf

    def widen(_, tensors):
        for name, (data, kind) in tensors.items():
            tensors[name] = gguf.quants.dequantize(data, kind), gguf.GGMLQuantizationType.F32

    editing.edit_gguf(path, path.with_name(f"exact-{path.name}"), widen)


def q8_0(source, folder):
    llama_cpp.convert(source, folder / "q8_0.gguf", "--outtype=q8_0")
    dequantize(folder / "q8_0.gguf")


def fused(source, folder):
    options = "--fuse-qkv", "--fuse-gate-up-exps", "--split-max-tensors=40"
    llama_cpp.convert(source, folder / "fused.gguf", "--outtype=f32", *options)


def build(name, folder):
    recipe = MODELS[name]
    source = checkpoints.tiny(name).with_name(recipe.source)
    if recipe.mlx:
        _mlx(source, folder, *recipe.mlx)
    if recipe.gguf is not None:
        llama_cpp.convert(source, folder / "f32.gguf", "--outtype=f32", *recipe.gguf)
    recipe.convert(source, folder)


if __name__ == "__main__":
    checkpoints.build_stale("conversions", build, first=sys.argv[1])

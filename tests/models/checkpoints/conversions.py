"""Converts the tiny models with mlx-lm and llama.cpp.

Beside each quantised form lies its twin, "exact-FORM": the same weights as float32.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm

from tests.models import checkpoints
from tests.models.checkpoints import editing, llama_cpp, originals
from tests.models.checkpoints.configs import WIDE

_MLX_FORMATS = {"llama": (4, 64), "qwen3": (8, 32), "qwen3_5": (6, 64)}
_MLX_FORMATS |= {"qwen3_5_moe": (4, 32), "qwen3_next": (5, 64)}
_MIXED_TYPES = ("ffn_down_exps=q5_k", "ffn_up_exps=q3_k", "attn_k=iq4_xs", "attn_gate=q5_0")


def _choose_all_experts(config):
    """Rounding would swap experts that are nearly tied."""
    text = config.get("text_config", config)
    if "num_experts" in text:
        text["num_experts_per_tok"] = text["num_experts"]


def _mlx(name, source, folder):
    mlx_lm.convert(str(source), str(folder / "mlx"))
    bits, group = _MLX_FORMATS[name]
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


def _dequantize(path):
    import gguf

    def widen(_, tensors):
        for name, (data, kind) in tensors.items():
            tensors[name] = gguf.quants.dequantize(data, kind), gguf.GGMLQuantizationType.F32

    editing.edit_gguf(path, path.with_name(f"exact-{path.name}"), widen)


def build(root):
    for name in checkpoints.ARCHITECTURES:
        folder, is_released = root / name, name.startswith("qwen3_5")
        folder.mkdir()
        source = (
            checkpoints.released(name) if is_released else checkpoints.tiny(name, tokenizer=True)
        )
        _mlx(name, source, folder)
        options = ["--outtype=f32", *(["--no-mtp"] if name == "qwen3_next" else [])]
        llama_cpp.convert(source, folder / "f32.gguf", *options)
        if name in ("llama", "qwen3_5_moe"):
            options += ["--fuse-qkv", "--fuse-gate-up-exps", "--split-max-tensors=40"]
            llama_cpp.convert(source, folder / "fused.gguf", *options)
        elif name != "qwen3_next":
            llama_cpp.convert(source, folder / "q8_0.gguf", "--outtype=q8_0")
            _dequantize(folder / "q8_0.gguf")

    with tempfile.TemporaryDirectory() as scratch:
        originals.new_model(WIDE).save_pretrained(scratch)
        originals.save_tokenizer(scratch)
        wide, mixed = Path(scratch, "wide.gguf"), root / "qwen3_5_moe" / "mixed.gguf"
        llama_cpp.convert(scratch, wide, "--outtype=f32", "--no-mtp")
        overrides = [word for rule in _MIXED_TYPES for word in ("--tensor-type", rule)]
        llama_cpp.quantize(wide, mixed, "Q4_K_M", *overrides)
        _dequantize(mixed)


if __name__ == "__main__":
    build(Path(sys.argv[1]))

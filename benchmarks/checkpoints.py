"""The models that the benchmarks time: SmolLM2's real files, and Qwen3.5's shapes."""

import re
from functools import partial

import metalrt
from metalrt._cli.shapes import QWEN3_5_0_8B
from metalrt.models._architectures import built_in
from metalrt.models._checkpoints.gguf import gguf_names
from metalrt.models._checkpoints.random import RandomTensors
from metalrt.models._checkpoints.safetensors import text_model
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.tensors import ALL
from metalrt.models._checkpoints.weights import check
from scripts import fetch
from tests.models import checkpoints


def _qwen(layers, width, heads, key_heads, value_heads, **others):
    return QWEN3_5_0_8B | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "linear_num_value_heads": value_heads,
        **others,
    }


_UNTIED = {"tie_word_embeddings": False}
_EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SHAPES = {
    "Qwen3.5-0.8B": QWEN3_5_0_8B,
    "Qwen3.5-4B": _qwen(32, 2560, 16, 4, 32, intermediate_size=9216),
    "Qwen3.5-27B": _qwen(64, 5120, 24, 4, 48, intermediate_size=17408, **_UNTIED),
    "Qwen3.5-35B-A3B": _qwen(40, 2048, 16, 2, 32, **_EXPERTS, **_UNTIED),
}
# From GGUF's keys to those of config.json.
_SIZES = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def _write_random(path, config, kind):
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "qwen35")
    sizes = {key: config[name] for key, name in _SIZES.items()}
    sizes["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    sizes |= {"ssm.conv_kernel": 4, "full_attention_interval": 4, "rope.dimension_count": 64}
    for key, size in sizes.items():
        writer.add_uint32(f"qwen35.{key}", size)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("none")

    (architecture, text), tensors = (
        text_model(Settings(path, config), built_in()),
        RandomTensors(kind),
    )
    check(partial(architecture.build, text), text, tensors, metalrt.device("cpu"))
    for name, tensor in tensors.taken.items():
        called = gguf_names(name, architecture.gguf)[0]
        if tensor.format == kind:
            writer.add_tensor(called, *tensor.read(ALL), raw_dtype=gguf.GGMLQuantizationType[kind])
        else:
            values = tensor.floats()
            if layer := re.search(r"layers\.(\d+)\..*norm", name):
                # Layers of equal weight would magnify any engine's 8-bit rounding to 15%.
                values = values / (int(layer[1]) + 1) ** 0.25
            writer.add_tensor(called, -np.exp(values) if "A_log" in name else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(model, kind):
    """Every matrix of a Qwen3.5 file is random blocks of that type. It is kept under .cache."""
    if model not in SHAPES:
        return checkpoints.smollm2(kind)

    def write(folder):
        folder.mkdir()
        _write_random(folder / "model.gguf", SHAPES[model], kind)

    return fetch.once(fetch.CACHE / f"{model}-{kind}", write) / "model.gguf"

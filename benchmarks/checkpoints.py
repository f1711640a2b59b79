"""The models that the benchmarks time: SmolLM2's real files, and the real shapes of others."""

import copy
import gc
import math
import re
from functools import lru_cache, partial

import metalrt
from metalrt import models
from metalrt._cli.shapes import QWEN3_5_0_8B
from metalrt.models._architectures import built_in
from metalrt.models._architectures.qwen4 import QWEN4
from metalrt.models._checkpoints.gguf import gguf_names
from metalrt.models._checkpoints.gguf_settings import _KEYS, ROPE_KEYS
from metalrt.models._checkpoints.random import RandomTensors
from metalrt.models._checkpoints.safetensors import text_model
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.tensors import ALL, Tensor
from metalrt.models._checkpoints.weights import assemble, check
from scripts import fetch
from tests.models import checkpoints
from tests.models.checkpoints.editing import edit_gguf
from tests.models.loading.support import weights_in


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
_QWEN4 = {
    "model_type": "qwen4_exp_text",
    "vocab_size": 20_480,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "eos_token_id": 0,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "moe_intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 150_000.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "gguf": {"attention.value_length": 64},
}
_ATTENDING = (2, 5, 8, 10, 12, 14)
_LFM2 = {
    "model_type": "lfm2",
    "vocab_size": 65_536,
    "max_position_embeddings": 128_000,
    "num_hidden_layers": 16,
    "full_attn_idxs": list(_ATTENDING),
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "block_auto_adjust_ff_dim": False,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "conv_L_cache": 3,
    "norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 1e6},
    "gguf": {"attention.head_count_kv": [8 * (i in _ATTENDING) for i in range(16)]},
}


def _gemma4(layers, period, width, heads, key_heads, full_key_heads, mlp, share=1, **others):
    """With `share`, only that part of its layers and of its vocabulary, for a small machine."""
    layers = round(layers * share)
    slides = [(i + 1) % period > 0 and i + 1 < layers for i in range(layers)]
    config = {
        "model_type": "gemma4_text",
        "vocab_size": 256 * round(1024 * share),
        "max_position_embeddings": 131_072,
        "num_hidden_layers": layers,
        "sliding_window_pattern": period,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "num_global_key_value_heads": full_key_heads,
        "attention_k_eq_v": full_key_heads != key_heads,
        "intermediate_size": mlp,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "rms_norm_eps": 1e-6,
        "final_logit_softcapping": 30.0,
        **others,
    }
    storing = layers - config.get("num_kv_shared_layers", 0)
    gguf = {
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [key_heads if x else full_key_heads for x in slides],
        "feed_forward_length": [mlp << (i >= storing) for i in range(layers)],
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        gguf |= {key: 512, f"{key}_swa": 256}
    return config | {"gguf": gguf}


_E2B = {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_A4B = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
SHAPES = {
    "Gemma 4 E2B": _gemma4(35, 5, 1536, 8, 1, 1, 6144, sliding_window=512, **_E2B),
    "Gemma 4 26B-A4B": _gemma4(30, 6, 2816, 16, 8, 2, 2112, **_A4B),
    "Gemma 4 26B-A4B (3 layers)": _gemma4(30, 6, 2816, 16, 8, 2, 2112, 0.1, **_A4B),
    "Gemma 4 31B": _gemma4(60, 6, 5376, 32, 16, 4, 21504),
    "Gemma 4 31B (6 layers)": _gemma4(60, 6, 5376, 32, 16, 4, 21504, 0.1),
    "LFM2-1.2B": _LFM2,
    "gpt-oss-20b": _GPT_OSS,
    # A sixth of it, for a small machine: 4 of its 24 layers, and that share of its vocabulary.
    "gpt-oss (4 layers)": _GPT_OSS | {"num_hidden_layers": 4, "vocab_size": 33_536},
    "Qwen3.5-0.8B": QWEN3_5_0_8B,
    "Qwen3.5-4B": _qwen(32, 2560, 16, 4, 32, intermediate_size=9216),
    "Qwen3.5-27B": _qwen(64, 5120, 24, 4, 48, intermediate_size=17408, **_UNTIED),
    "Qwen3.5-35B-A3B": _qwen(40, 2048, 16, 2, 32, **_EXPERTS, **_UNTIED),
    # A twelfth of Qwen3.8-Flash-Next: 4 of its 48 layers, and that share of its vocabulary.
    "Qwen4 (4 layers)": _qwen(4, 2560, 24, 2, 48, **_QWEN4, **_UNTIED),
    "Qwen3-4B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "max_position_embeddings": 40_960,
        "num_hidden_layers": 36,
        "hidden_size": 2560,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 9728,
        "tie_word_embeddings": True,
    },
}
# llama.cpp's milliseconds for Q4_K on an H100 80GB HBM3, with the better of chunks of 512 and 2048,
# and our target for the ratio.
_PHASES = ("decode", "8 rows", "prefill 24", "prefill 512", "prefill 32,768", "32 prompts")
_H100 = {
    "Qwen3.5-0.8B": ((1.43, 2.49, 3.27, 16.8, 883, 32.0), (2.5, 2.2, 2.2, 3, 2, 1.8)),
    "Qwen3-4B": ((3.05, 3.35, 4.49, 33.3, 2961, 82.6), (2, 1.5, 1.4, 1.4, 1.2, 1.2)),
    "Qwen3.5-35B-A3B": ((3.83, 6.64, 8.70, 58.3, 2792, 114), (2.4, 2, 1.7, 1.9, 1.6, 1.5)),
    "Qwen3.5-27B": ((12.1, 11.8, 18.3, 189, 11_658, 513), (1.9, 1.5, 1.6, 1.6, 1.4, 1.4)),
}
H100 = {
    name: dict(zip(_PHASES, zip(*figures, strict=True), strict=True))
    for name, figures in _H100.items()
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


def _add_qwen4(writer, config):
    """Its table is small, as random weights' is, and so is always in the file cache."""
    from gguf import GGUFValueType

    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    writer.add_array("qwen4exp.attention.compress_ratios", [0, 0, 0, 4])
    sizes = {
        key: config[name] for name, key in QWEN4.gguf.keys.items() if name.startswith(("hc", "ind"))
    }
    sizes |= {"ple.ngram_size": 3, "ple.heads_per_ngram": 8, "ple.conv_kernel": 4}
    sizes |= {"ple.eos_token_id": 0, "embedding_length_per_layer_input": 160}
    for key, size in sizes.items():
        writer.add_uint32(f"qwen4exp.{key}", size)
    writer.add_array("qwen4exp.ple.layers", [1])
    constants = {
        "layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
        "head_vocab_sizes": [1009] * 16,
        "head_offsets": list(range(0, 1009 * 16, 1009)),
    }
    for key, values in constants.items():
        writer.add_key_value(
            f"qwen4exp.ple.{key}", values, GGUFValueType.ARRAY, GGUFValueType.UINT64
        )


def _add_hybrid(writer, config):
    sizes = {key: config[name] for key, name in _SIZES.items()}
    sizes["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    sizes |= {"ssm.conv_kernel": 4, "full_attention_interval": 4, "rope.dimension_count": 64}
    for key, size in sizes.items():
        writer.add_uint32(f"{writer.arch}.{key}", size)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_rope_freq_base(1e7)
    writer.add_layer_norm_rms_eps(1e-6)


def _add_by_tables(writer, config, names):
    """Runs the reader's tables backwards. A config's "gguf" has the keys that those lack."""
    from gguf import GGUFValueType

    keys = _KEYS | {"num_hidden_layers": "block_count", "vocab_size": "vocab_size"} | names.keys
    rope = config.get("rope_parameters", {})
    values = {name: config[key] for key, name in keys.items() if key in config}
    values |= {name: rope[key] for key, name in ROPE_KEYS.items() if key in rope}
    for name, value in (values | config.get("gguf", {})).items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(f"{names.name}.{name}", value, kind)


# Gemma 4 leaves the scales of its scores and of its router's logits to the first two. The others
# keep an expert that rounding has swapped from changing all the later layers.
_FACTORS = {
    ("gemma4_text", "self_attn.q_norm.weight"): 1 / 16,
    ("gemma4_text", "router.scale"): 50,
    ("gemma4_text", "post_feedforward_layernorm_2.weight"): 0.1,
    ("gpt_oss", "mlp.experts.down_proj.weight"): 1 / 16,
    ("gpt_oss", "mlp.experts.down_proj.bias"): 1 / 16,
}


class _Tensors(RandomTensors):
    """As in gpt-oss's files, its experts have the type, and its other matrices are Q8_0."""

    def __init__(self, config, kind):
        super().__init__(kind)
        self.model_type = config["model_type"]
        self.others = RandomTensors("Q8_0") if self.model_type == "gpt_oss" else None

    def take(self, name, *arguments):
        if self.others and ".experts." not in name:
            return self.taken.setdefault(name, self.others.take(name, *arguments))
        if not (factor := _FACTORS.get((self.model_type, name.split(".", 2)[-1]))):
            return super().take(name, *arguments)
        scaled = copy.copy(self)  # which shares `taken`
        scaled.spread /= factor
        tensor = RandomTensors.take(scaled, name, *arguments)
        if tensor.format == "F32":  # a vector, which `spread` does not scale
            tensor = self.taken[name] = Tensor.of(tensor.floats() * factor)
        return tensor


def _write_random(path, config, kind):
    import gguf
    import numpy as np

    architecture, text = text_model(Settings(path, config), built_in())
    writer = gguf.GGUFWriter(path, architecture.gguf.name)
    if architecture is QWEN4:
        _add_qwen4(writer, config)
    if "linear_num_value_heads" in config:
        _add_hybrid(writer, config)
    else:
        _add_by_tables(writer, config, architecture.gguf)
    writer.add_tokenizer_model("none")

    tensors = _Tensors(config, kind)
    if config["model_type"] == "gemma4_text":
        writer.add_tensor("rope_freqs.weight", np.float32([1] * 64 + [1e30] * 192))
    check(partial(architecture.build, text), text, tensors, metalrt.device("cpu"))
    for name, tensor in tensors.taken.items():
        called = gguf_names(name, architecture.gguf)[0]
        if tensor.format != "F32" and "_gate_inp" not in called:  # converters spare the routers
            raw = gguf.GGMLQuantizationType[tensor.format]
            writer.add_tensor(called, *tensor.read(ALL), raw_dtype=raw)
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
    """Every matrix of a file is random blocks of that type. It is kept under .cache."""
    if model not in SHAPES:
        return checkpoints.smollm2(kind)

    def write(folder):
        folder.mkdir()
        _write_random(folder / "model.gguf", SHAPES[model], kind)

    return fetch.once(fetch.CACHE / f"{model}-{kind}", write) / "model.gguf"


def model_of(dev, name, kind, from_file=True):
    """Only the latest is kept. On CUDA no peer runs beside it, so it needs no file."""
    return _model(dev, name, kind, from_file and dev.kind != "cuda")


@lru_cache(maxsize=1)
def _model(dev, name, kind, from_file):
    gc.collect()
    if from_file:
        return models.load(gguf_file(name, kind), device=dev)
    architecture, text = text_model(Settings(name, SHAPES[name]), built_in())
    build, tensors = partial(architecture.build, text), _Tensors(SHAPES[name], kind)
    return models.Model(assemble(build, text, tensors, dev))


def product_flops(network, tokens, logits):
    """Of the matrices that so many tokens meet, and of the head for so many rows of logits."""
    storing = getattr(network, "storing", network.depth)  # later layers serve only the logits
    sizes = (
        math.prod(weight.shape[-2:])
        * (getattr(half, "inner", half).k if weight.shape[2:] else 1)
        * (tokens if i < storing else logits)
        for i, block in enumerate(network.blocks)
        for half in block.sublayers
        for weight in weights_in(half)
    )
    return 2 * (sum(sizes) + logits * network.vocabulary * network.width)


def _add_qwen_tokenizer(metadata, _):
    """Qwen3.5's template and vocabulary. Words fill it up, so that any random token has text."""
    import gguf

    folder = fetch.llama_cpp() / "models"
    fields = gguf.GGUFReader(folder / "ggml-vocab-qwen35.gguf").fields
    text = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")}
    tokens, types = text["tokenizer.ggml.tokens"], text["tokenizer.ggml.token_type"]
    used = len(tokens) - types.count(gguf.TokenType.UNUSED)
    words = range(used, metadata["qwen35.vocab_size"])
    tokens[used:], types[used:] = [f"\u0120word{i}" for i in words], [1] * len(words)
    text["tokenizer.chat_template"] = (folder / "templates" / "Qwen3.5-4B.jinja").read_text()
    # llama.cpp wants these ids unsigned, and finds the stop tokens by their names.
    metadata |= {key: value for key, value in text.items() if not key.endswith("_token_id")}


def chat_file(model, kind):
    """As `gguf_file`, with a tokenizer and a chat template."""
    if model not in SHAPES:
        return gguf_file(model, kind)

    def write(folder):
        folder.mkdir()
        edit_gguf(gguf_file(model, kind), folder / "model.gguf", _add_qwen_tokenizer)

    return fetch.once(fetch.CACHE / f"{model}-{kind}-chat", write) / "model.gguf"

"""GGUF files as users have them, and damaged ones. The `gguf` package is the judge."""

import os
import shutil
import struct
import tracemalloc
from functools import partial

import numpy as np
import pytest

import metalrt
from metalrt.models._architectures import built_in
from metalrt.models._checkpoints.gguf import read_gguf
from metalrt.models._checkpoints.weights import check
from metalrt.models._gguf import read_header
from metalrt.models._load import load_network
from scripts import fetch
from tests.models import checkpoints
from tests.models.checkpoints import converted
from tests.models.checkpoints.editing import edit_gguf
from tests.models.loading.support import assert_matches, assert_refused, logits_of

F32, MXFP4 = 0, 39


@pytest.fixture
def edited(tmp_path):
    # Ollama's files have no suffix.
    return lambda name, change: edit_gguf(
        converted(name, "f32.gguf"), tmp_path / "sha256-0", change
    )


def test_the_header_is_what_the_gguf_package_reads():
    import gguf

    path = converted("qwen3_5_moe", "mixed.gguf")
    ours, theirs = read_header(path), gguf.GGUFReader(path)
    fields = {key: x.contents() for key, x in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == fields
    assert ours.tensors == {
        x.name: (tuple(x.shape[::-1]), x.tensor_type, x.data_offset) for x in theirs.tensors
    }
    mixed = {"Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q5_0"}
    assert mixed < {x.tensor_type.name for x in theirs.tensors}


def test_a_real_vocabulary():
    metadata = read_header(fetch.llama_cpp() / "models" / "ggml-vocab-qwen35.gguf").metadata
    assert len(metadata["tokenizer.ggml.tokens"]) == len(metadata["tokenizer.ggml.token_type"])
    assert metadata["tokenizer.ggml.merges"][0] == "Ġ Ġ"


def test_ollamas_habits(edited):
    def as_ollama(metadata, tensors):
        del metadata["qwen35.attention.recurrent_layers"], metadata["qwen35.nextn_predict_layers"]
        metadata |= {
            "qwen35.block_count": 3,
            "qwen35.attention.head_count_kv": [0, 2, 0],
            "qwen35.rope.dimension_sections": [2, 1, 1],
            "qwen35.mrope_sections": [2, 1, 1],
            "qwen35.rope.mrope_interleaved": True,
            "qwen35.ssm.v_head_reordered": True,
            "qwen35.vision.block_count": 1,
            "qwen35.image_token_id": 9,
            "qwen35.split.no": 0,
            "qwen35.quantize.imatrix.file": "imatrix.dat",
            "tokenizer.ggml.eos_token_ids": [2, 0],
            "general.sampling.temp": 0.5,
            "general.sampling.top_k": 20,
        }
        for name in list(tensors):
            renamed = name.replace("ssm_dt.bias", "ssm_dt").replace("blk.3.", "mtp.layers.0.")
            tensors[renamed] = tensors.pop(name)
        tensors["v.blk.0.attn_q.weight"] = np.zeros((4, 4), np.float32), F32

    path = edited("qwen3_5", as_ollama)
    assert_matches(path, "qwen3_5")
    loaded = load_network(path)
    assert loaded.stop_tokens == {0, 2}
    assert loaded.sampling == {"temperature": 0.5, "top_k": 20, "top_p": 0.95, "min_p": 0.05}


def test_qwen3_next_that_ollama_calls_qwen35moe_keeps_its_order_of_heads(edited):
    def rename(metadata, _):
        for key in [key for key in metadata if key.startswith("qwen3next.")]:
            metadata[key.replace("qwen3next", "qwen35moe")] = metadata.pop(key)
        metadata["general.architecture"] = "qwen35moe"

    assert_matches(edited("qwen3_next", rename), "qwen3_next")


def test_qwen3_5_with_the_projections_apart_as_older_converters_left_them(edited):
    def take_apart(_, tensors):
        for layer in ("blk.0", "blk.2"):
            for whole, first, second, at in [
                ("attn_qkv_gate", "attn_qkv", "attn_gate", 256),
                ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", 6),
            ]:
                rows, _ = tensors.pop(f"{layer}.{whole}.weight")
                tensors[f"{layer}.{first}.weight"] = rows[:at], F32
                tensors[f"{layer}.{second}.weight"] = rows[at:], F32

    assert_matches(edited("qwen3_5", take_apart), "qwen3_5")


def test_qwen3_next_with_the_older_ssm_in_and_a_flat_shared_gate(edited):
    from safetensors.numpy import load_file

    original = load_file(checkpoints.tiny("qwen3_next") / "model.safetensors")

    def interleave(_, tensors):
        for i in (0, 2):
            del tensors[f"blk.{i}.attn_qkv.weight"], tensors[f"blk.{i}.attn_gate.weight"]
            rows = original[f"model.layers.{i}.linear_attn.in_proj_qkvz.weight"]
            tensors[f"blk.{i}.ssm_in.weight"] = rows, F32
            gate = f"blk.{i}.ffn_gate_inp_shexp.weight"
            tensors[gate] = tensors[gate][0].ravel(), F32

    assert_matches(edited("qwen3_next", interleave), "qwen3_next")


def test_ssm_a_is_not_exponentiated_again_and_only_qwen3_5_has_tiled_heads(edited):
    path = edited("qwen3_5", lambda _, x: x.update({"blk.0.ssm_a": (np.full(6, -0.04, "f4"), F32)}))
    layer = load_network(path).network.blocks[0].sublayers[0]
    assert np.exp(-np.exp(layer.weights.a_log.numpy())) == pytest.approx(0.96, abs=1e-3)
    assert layer.head_map == "tiled"
    other = load_network(converted("qwen3_next", "f32.gguf")).network
    assert other.blocks[0].sublayers[0].head_map == "grouped"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "general.architecture must be .* got 'rwkv7'"),
        ({"llama.expert_count": 8}, "llama.expert_count must be 0, got 8"),
        ({"general.type": "adapter"}, "general.type must be 'model'"),
        ({"llama.attention.sliding_window": 8}, "llama.attention.sliding_window must be absent"),
        ({"llama.attention.causal": False}, "llama.attention.causal must be True"),
        ({"llama.rope.scaling.type": "longrope"}, "got 'longrope'"),
        ({"llama.attention.head_count_kv": [2, 4]}, "llama.attention.head_count_kv must be an int"),
        ({"llama.attention.value_length": 16}, "value_length must be 32"),
        ({"llama.block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, "blk.1.* is unexpected"),
        ({"llama.feed_forward_length": 128}, r"ffn_gate.weight must have shape \[128, 64\]"),
    ],
)
def test_settings_that_are_refused(edited, settings, cause):
    assert_refused(edited("llama", lambda metadata, _: metadata.update(settings)), cause)


def _rope_of(path):
    return load_network(path).network.blocks[0].sublayers[0].options["rope"]


def test_keys_that_llama_cpp_does_not_read(edited):
    unread = {
        "attention.head_dim": 32,
        "attention.layer_norm_epsilon": 1e-5,
        "rope.scaling.yarn_attn_factor": 0.8,
        "rope.scaling.yarn_ext_factor": 1.0,
        "use_parallel_residual": True,
        "tensor_data_layout": "Meta AI original pth",
        "expert_count": 0,
    }
    added = {f"qwen3.{key}": value for key, value in unread.items()}
    assert_matches(edited("qwen3", lambda metadata, _: metadata.update(added)), "qwen3")


def test_the_older_key_of_linear_scaling_and_a_factor_on_yarns_scale(edited):
    plain, yarn = (_rope_of(converted(name, "f32.gguf")) for name in ("qwen2", "qwen3"))
    slowed = _rope_of(edited("qwen2", lambda x, _: x.update({"qwen2.rope.scale_linear": 4.0})))
    np.testing.assert_allclose(slowed.frequencies.numpy(), plain.frequencies.numpy() / 4)
    halved = edited("qwen3", lambda x, _: x.update({"qwen3.rope.scaling.attn_factor": 0.5}))
    assert _rope_of(halved).scale == pytest.approx(yarn.scale / 2)


def test_ollamas_qwen3_with_experts(edited):
    def as_ollama(metadata, _):
        del metadata["qwen3moe.expert_feed_forward_length"]
        metadata["qwen3moe.norm_top_k_prob"] = True

    assert_matches(edited("qwen3_moe", as_ollama), "qwen3_moe")


def test_ollamas_lfm2(edited):
    def as_ollama(metadata, tensors):
        metadata["lfm2.feed_forward_length"] = 200  # before its adjustment
        tensors["output_norm.weight"] = tensors.pop("token_embd_norm.weight")

    assert_matches(edited("lfm2", as_ollama), "lfm2")


def test_ollamas_mistral3(edited):
    def as_ollama(metadata, _):
        assert metadata["general.architecture"] == "mistral3"
        unset = {f"rope.scaling.{key}": 0.0 for key in ("factor", "beta_fast", "beta_slow")}
        more = {"rope.scaling.type": "default", "image_token_index": 10, "spatial_merge_size": 2}
        metadata |= {f"mistral3.{key}": value for key, value in (unset | more).items()}

    assert_matches(edited("mistral3", as_ollama), "mistral3")


@pytest.mark.parametrize("key", ["attention.temperature_scale", "rope.scaling_beta"])
def test_ministral_3_is_refused_for_its_scale_on_the_queries(edited, key):
    assert_refused(edited("mistral3", lambda x, _: x.update({f"mistral3.{key}": 0.1})), key)


def _as_ollamas_gpt_oss(metadata, tensors):
    for key in [key for key in metadata if key.startswith("gpt-oss.")]:
        value = metadata.pop(key)
        if not key.endswith(("scaling.type", "yarn_truncate", "expert_feed_forward_length")):
            metadata[key.replace("gpt-oss", "gptoss")] = value
    metadata["general.architecture"] = "gptoss"
    for name in list(tensors):
        renamed = name.replace("attn_output", "attn_out").replace("sinks.weight", "sinks")
        tensors[renamed.replace("post_attention_norm", "ffn_norm")] = tensors.pop(name)


def test_ollamas_gpt_oss(edited):
    assert_matches(edited("gpt_oss", _as_ollamas_gpt_oss), "gpt_oss")


def test_ollamas_first_gpt_oss_with_fused_tensors_and_mxfp4_as_type_4(tmp_path):
    from safetensors.numpy import load_file

    released = load_file(converted("gpt_oss", "mxfp4") / "model.safetensors")

    def fuse(metadata, tensors):
        _as_ollamas_gpt_oss(metadata, tensors)
        for i in range(metadata["gptoss.block_count"]):
            for end in "weight", "bias":
                parts = [tensors.pop(f"blk.{i}.attn_{x}.{end}")[0] for x in "qkv"]
                tensors[f"blk.{i}.attn_qkv.{end}"] = np.concatenate(parts), F32
                del tensors[f"blk.{i}.ffn_gate_exps.{end}"], tensors[f"blk.{i}.ffn_up_exps.{end}"]
            for name in "gate_up", "down":
                scales, codes, bias = (
                    released[f"model.layers.{i}.mlp.experts.{name}_proj_{part}"]
                    for part in ("scales", "blocks", "bias")
                )
                rows = np.concatenate([scales[..., None], codes], -1).reshape(*bias.shape, -1)
                tensors[f"blk.{i}.ffn_{name}_exps.weight"] = rows, MXFP4
                tensors[f"blk.{i}.ffn_{name}_exps.bias"] = bias, F32

    usual = converted("gpt_oss", "mxfp4.gguf")
    path = edit_gguf(usual, tmp_path / "blob", fuse)
    data = path.read_bytes()
    for name, (shape, kind, _) in read_header(path).tensors.items():
        entry = name.encode() + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        data = data.replace(entry + bytes([MXFP4]), entry + bytes([4])) if kind == MXFP4 else data
    path.write_bytes(data)
    tokens, _ = checkpoints.expected("gpt_oss")
    np.testing.assert_allclose(logits_of(path, tokens), logits_of(usual, tokens), atol=1e-5)


def test_unknown_types_are_refused_by_name(edited):
    import gguf

    kind = gguf.GGMLQuantizationType.NVFP4
    blocks = {"blk.0.ffn_up.weight": (np.zeros((192, 36), np.uint8), kind)}
    assert_refused(edited("llama", lambda _, x: x.update(blocks)), "ffn_up.weight has type NVFP4")


def test_every_type_has_its_name():
    import gguf

    from metalrt.models._checkpoints.gguf import _TYPES

    assert {kind.value: kind.name for kind in gguf.GGMLQuantizationType}.items() <= _TYPES.items()


def _patched(offset, data):
    return lambda file: file[:offset] + data + file[offset + len(data) :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file[:-1], "truncated: it has"),
        (lambda file: file[:3000], "ends inside its GGUF header"),
        (lambda file: b"", "not a GGUF file"),
        (lambda file: b"<!DOCTYPE html>", "not a GGUF file: it starts with b'<!DO'"),
        (lambda file: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (_patched(4, struct.pack("<I", 1)), "got version 1"),
        (_patched(4, struct.pack(">I", 3)), "got big-endian"),
        (_patched(8, struct.pack("<Q", 2**60)), "damaged GGUF header: .* tensors"),
        (_patched(24, struct.pack("<Q", 2**64 - 1)), "ends inside its GGUF header"),
    ],
)
def test_damaged_files(tmp_path, damage, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(damage(converted("llama", "f32.gguf").read_bytes()))
    assert_refused(path, cause)


def test_a_type_that_does_not_fill_its_tensors_bytes(tmp_path):
    data = converted("llama", "f32.gguf").read_bytes()
    entry = b"blk.0.ffn_up.weight" + struct.pack("<IQQ", 2, 64, 192)
    path = tmp_path / "model.gguf"
    path.write_bytes(data.replace(entry + b"\0", entry + b"\1"))
    assert_refused(path, "ffn_up.weight does not end where the next starts")


def test_incomplete_split_sets(tmp_path):
    names = [f"fused-0000{i}-of-00002.gguf" for i in (1, 2)]
    first, second = (shutil.copy(converted("qwen3_5_moe", name), tmp_path) for name in names)
    assert_refused(second, f"give the first, {names[0]}", file=names[1])
    os.truncate(second, 100_000)
    assert_refused(first, "truncated", file=second)
    os.remove(second)
    assert_refused(first, "split set is missing", file=second)
    assert_refused(shutil.move(first, tmp_path / "renamed.gguf"), "one file of 2")


def _mutate(rng, header, spots):
    """Most changes land on the numbers that follow a key or a tensor's name."""
    for _ in range(rng.integers(1, 4)):
        at = (
            rng.choice(spots) + rng.integers(24)
            if rng.random() < 0.8
            else rng.integers(len(header))
        )
        if rng.random() < 0.5:
            header[at] ^= 1 << rng.integers(8)
        else:
            edge = int(rng.choice([0, 1, 8, 9, 12, 255, 2**16, 2**22, 2**31, 2**32 - 1, 2**62]))
            size = 8 if edge >= 2**32 else int(rng.choice([4, 8]))
            header[at : at + size] = edge.to_bytes(size, "little")
    return header


@pytest.mark.parametrize(("name", "form"), [("qwen3_5_moe", "mixed.gguf"), ("qwen3", "q8_0.gguf")])
def test_fuzzed_headers_are_read_or_refused_in_bounded_memory(tmp_path, name, form):
    """FUZZ_ROUNDS in the environment asks for a longer run."""
    rng, rounds = np.random.default_rng(7), int(os.environ.get("FUZZ_ROUNDS", 300))
    path = shutil.copy(converted(name, form), tmp_path / "fuzzed.gguf")
    clean = read_header(path)
    header = path.read_bytes()[: min(entry.offset for entry in clean.tensors.values()) + 32]
    spots = [header.index(key.encode()) + len(key) for key in (*clean.metadata, *clean.tensors)]
    refusals = 0
    tracemalloc.start()
    try:
        for _ in range(rounds):
            with open(path, "r+b") as file:
                file.write(_mutate(rng, bytearray(header), spots)[: len(header)])
            try:
                architecture, config, tensors, *_ = read_gguf(path, built_in())
                check(partial(architecture.build, config), config, tensors, metalrt.device("cpu"))
            except ValueError as error:
                assert str(error).startswith(str(path))
                refusals += 1
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert rounds / 2 < refusals < rounds

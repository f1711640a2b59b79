"""Folders as users have them: each runs right, or is refused with its cause."""

import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest

import metalrt
from metalrt.models._checkpoints import weights
from metalrt.models._load import load_network
from tests.models import checkpoints
from tests.models.checkpoints import converted, tiny
from tests.models.checkpoints.editing import edit_folder
from tests.models.loading.support import assert_matches, assert_refused, logits_of, relative_error

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(checkpoints.released("qwen3_5"), tmp_path / "a folder, café")


def shards(folder):
    return sorted(folder.glob("model-0*.safetensors"))


def test_json_with_a_bom_and_crlf(sharded):
    for path in sharded.glob("*.json"):
        if "token" not in path.name:
            text = json.dumps(json.loads(path.read_text()), indent=2)
            path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_matches(sharded, "qwen3_5")


def test_links_to_blobs_as_in_the_hubs_cache(sharded, tmp_path):
    for i, path in enumerate(list(sharded.iterdir())):
        path.rename(tmp_path / f"blob{i}")
        path.symlink_to(f"../blob{i}")
    assert_matches(str(sharded), "qwen3_5")


def test_stray_files_and_an_index_copied_from_another_model(sharded):
    index = {"weight_map": {UP: "model-00001-of-00099.safetensors"}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    for stray in ("._model-00001.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        (sharded / stray).write_bytes(b"\0\5\26\7")
    assert_matches(sharded, "qwen3_5")


def test_tensors_that_start_at_odd_bytes(tmp_path):
    folder = edit_folder(tiny("qwen3_5"), tmp_path)
    data = (folder / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    shifted = (size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :]
    (folder / "model.safetensors").write_bytes(shifted)
    assert_matches(folder, "qwen3_5")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_16_bit_weights(tmp_path, dtype):
    def cast(*dtypes):
        return lambda x: x.update({k: v.astype(dtypes[0]).astype(dtypes[1]) for k, v in x.items()})

    narrow = edit_folder(tiny("qwen3_5"), tmp_path / "narrow", cast(dtype, dtype))
    wide = edit_folder(tiny("qwen3_5"), tmp_path / "wide", cast(dtype, np.float32))
    tokens, _ = checkpoints.expected("qwen3_5")
    assert relative_error(logits_of(narrow, tokens), logits_of(wide, tokens)) < 1e-2


def test_a_tied_head_that_is_stored_too_is_kept_only_if_it_differs(tmp_path):
    def with_head(factor):
        def add(tensors):
            tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]

        return edit_folder(tiny("qwen3"), tmp_path / str(factor), add)

    assert load_network(with_head(1)).network.nbytes == load_network(tiny("qwen3")).network.nbytes
    tokens, expected = checkpoints.expected("qwen3")
    assert relative_error(logits_of(with_head(2), tokens), 2 * expected[:26]) < 1e-5


def test_mtp_tensors_and_small_gains_do_not_add_a_second_one_to_mlx_norms(tmp_path):
    def add_mtp(tensors):
        layer = "language_model.model.layers.0"
        assert tensors[f"{layer}.post_attention_layernorm.weight"].mean() < 0.3
        tensors["mtp.pre_fc_norm_hidden.weight"] = np.full(64, 0.27, np.float32)
        tensors["language_model.mtp.norm.weight"] = np.full(64, 0.94, np.float32)

    assert_matches(edit_folder(converted("qwen3_5", "mlx"), tmp_path, add_mtp), "qwen3_5")


def test_mlx_bits_and_groups_come_from_the_shapes(tmp_path):
    source, wrong = converted("qwen3_5_moe", "mlx-quantised"), {"bits": 3, "group_size": 128}
    edited = edit_folder(source, tmp_path, quantization=wrong, quantization_config=wrong)
    tokens, _ = checkpoints.expected("qwen3_5_moe")
    assert np.array_equal(logits_of(edited, tokens), logits_of(source, tokens))


def test_stop_tokens_of_both_configs_are_joined(sharded):
    (sharded / "generation_config.json").write_text('{"eos_token_id": [7, 8, 999, -1, true]}')
    assert load_network(sharded).stop_tokens == {0, 7, 8}


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {}),
        ({"presence_penalty": -0.5, "top_k": 50.0}, {"presence_penalty": -0.5}),
        ({"do_sample": True, "top_k": 50.0}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "temperature": 0, "top_p": 0.9}, {}),
        ({"do_sample": True, "top_k": 0}, {"temperature": 1}),
        ({"temperature": 0.6, "top_k": 20, "min_p": 0}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "top_p": 0.9, "repetition_penalty": 2}, {"repetition_penalty": 2}),
    ],
)
def test_sampling_defaults(sharded, generation, expected):
    (sharded / "generation_config.json").write_text(json.dumps(generation))
    assert load_network(sharded).sampling == expected


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama", {"model_type": "rwkv7"}, "known architecture .* got 'rwkv7'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act must be 'silu'"),
        ("llama", {"attention_bias": True}, "attention_bias must be False"),
        ("llama", {"hidden_size": None}, "hidden_size must .* missing"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer in"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ("llama", {"rms_norm_eps": "small"}, "rms_norm_eps must be a positive number"),
        ("llama", {"rms_norm_eps": True}, "rms_norm_eps must be a positive number, got True"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "known text model .* 'mistral4'"),
        ("lfm2", {"conv_bias": True}, "conv_bias must be False"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must have a number for each of 4"),
        ("smollm3", {"use_sliding_window": True}, "use_sliding_window must be False"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "got 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "yarn", "mscale": 2}}, "mscale must be absent"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quant_method .* 'awq'"),
        ("llama", {"quantization": {"mode": "nvfp4"}}, "mode must be 'affine' or 'mxfp4'"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window must be False"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "layer_types must be"),
        ("qwen3", {"dflash_config": {}}, "this is a draft model"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate must be True"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads must divide"),
        ("qwen3_next", {"num_experts_per_tok": 6}, r"num_experts_per_tok must be .* 1\.\.5"),
    ],
)
def test_settings_that_are_refused(tmp_path, name, settings, cause):
    assert_refused(edit_folder(tiny(name), tmp_path, **settings), cause, file="config.json")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.pop(UP), "layers.1.mlp.up_proj.weight is missing"),
        (lambda x: x.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda x: x.update({UP[:-6] + "bias": x[UP][0]}), "up_proj.bias is unexpected"),
        (lambda x: x.update({UP: x[UP].T.copy()}), r"shape \[192, 64\], got \[64, 192\]"),
        (lambda x: x.update({UP: x[UP].astype(np.int8)}), "up_proj.weight has type I8"),
        (lambda x: x.update({UP[:-6] + "scales": np.zeros(2, np.uint8)}), "in MXFP4, not nvfp4"),
        (lambda x: x.update({UP[:-6] + "scales": x[UP][:, :3].copy()}), r"\[192, 3\] scales"),
        (lambda x: x["model.norm.weight"].fill(np.nan), "norm.weight is damaged"),
    ],
)
def test_tensors_that_are_refused(tmp_path, change, cause):
    assert_refused(edit_folder(tiny("llama"), tmp_path, change), cause)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated or damaged"),
        (lambda path: os.truncate(path, 100), "truncated or damaged"),
        (lambda path: os.truncate(path, 0), "truncated or damaged"),
        (lambda path: path.write_text(POINTER), "Git LFS pointer"),
        (lambda path: path.unlink(), "shard is missing"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "shard is missing"),
    ],
)
def test_damaged_shards(sharded, damage, cause):
    shard = shards(sharded)[-1]
    damage(shard)
    assert_refused(sharded, cause, file=shard)


def test_folders_that_lack_their_files(sharded):
    assert_refused(shards(sharded)[0], "give its folder")
    for path in sharded.glob("model*"):
        path.unlink()
    assert_refused(sharded, "no model.safetensors.* For GGUF, give the file")
    (sharded / "config.json").write_text('{"model_type": "lla')
    assert_refused(sharded, "damaged JSON")
    (sharded / "config.json").unlink()
    assert_refused(sharded, "no config.json. For GGUF, give the file")


def test_quantize_is_refused_where_it_cannot_apply():
    assert_refused(converted("llama", "mlx-quantised"), "needs float weights", quantize="Q8_0")
    with pytest.raises(ValueError, match="quantize must be None, 'Q8_0' or 'Q4_0', got 'Q4_K'"):
        load_network(tiny("llama"), quantize="Q4_K")


def test_a_device_by_its_name_and_quantize_in_lower_case():
    network = load_network(tiny("llama"), device="cpu", quantize="q8_0").network
    assert network.device is metalrt.device("cpu")
    assert network.nbytes == load_network(tiny("llama"), quantize="Q8_0").network.nbytes
    with pytest.raises(TypeError, match="device must be a Device, or a name"):
        load_network(tiny("llama"), device=0)


def test_a_tied_model_that_kept_only_its_head(tmp_path):
    def keep_the_head(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    assert_matches(edit_folder(tiny("qwen3"), tmp_path, keep_the_head), "qwen3")


def test_stale_tables_of_rope(tmp_path):
    names = ["model.rotary_emb.inv_freq", "model.rotary_emb.original_inv_freq"]
    names += [f"model.layers.0.self_attn.rotary_emb.{x}" for x in ("cos_cached", "sin_cached")]
    stale = {name: np.zeros(16, np.float32) for name in names}
    assert_matches(edit_folder(tiny("llama"), tmp_path, lambda x: x.update(stale)), "llama")


def _list_in_the_index(folder, tensor, file):
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"][tensor] = file
    path.write_text(json.dumps(index))


def test_an_index_may_list_vision_in_a_subfolder_but_nothing_outside(sharded):
    _list_in_the_index(sharded, "vision_tower.patches.weight", "vision/model.safetensors")
    assert_matches(sharded, "qwen3_5")
    for outside in ("../other.safetensors", str(sharded.parent / "other.safetensors")):
        _list_in_the_index(sharded, UP, outside)
        assert_refused(sharded, "points outside its folder")


def test_an_adapter_beside_its_model_or_alone(sharded):
    (sharded / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert_refused(sharded, "holds an adapter .* merge_and_unload")
    (sharded / "config.json").unlink()
    assert_refused(sharded, "holds an adapter")


def test_yarn_that_is_added_to_a_config_lengthens_the_context(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 384}
    assert load_network(tiny("qwen2")).network.context == 512
    folder = edit_folder(tiny("qwen2"), tmp_path, rope_scaling=yarn)
    assert load_network(folder).network.context == 1536


@pytest.mark.parametrize("form", ["mlx/model.safetensors", "f32.gguf"])
def test_a_file_that_is_cut_short_during_the_load(tmp_path, monkeypatch, form):
    copy = shutil.copytree(converted("llama", ""), tmp_path / "llama")
    pack = weights.pack

    def cut_short_and_pack(*arguments):
        os.truncate(copy / form, 100_000)
        return pack(*arguments)

    monkeypatch.setattr(weights, "pack", cut_short_and_pack)
    with pytest.raises(ValueError, match=f"{form}: truncated"):
        load_network(copy / form.partition("/")[0])


@pytest.mark.parametrize("form", ["mlx", "f32.gguf"])
def test_a_loaded_model_keeps_no_file_open(form):
    source = converted("llama", form)
    load_network(source)  # for the imports
    before = set(os.listdir("/dev/fd"))
    loaded = load_network(source)
    assert set(os.listdir("/dev/fd")) <= before
    assert loaded.network.depth == 2


def test_the_packed_size_is_checked_before_anything_is_allocated(monkeypatch):
    dev, source = metalrt.Device("cpu"), converted("qwen3_5_moe", "mixed.gguf")
    needed, before = load_network(source).network.nbytes, dev.counters.live_bytes
    monkeypatch.setattr(metalrt.Device, "_free_bytes", lambda _: needed - 1)
    with pytest.raises(metalrt.AllocationError, match=r"weights take .* GB free; .* fewer bits"):
        load_network(source, device=dev)
    assert dev.counters.live_bytes == before
    monkeypatch.setattr(metalrt.Device, "_free_bytes", lambda _: needed)
    load_network(source, device=dev)

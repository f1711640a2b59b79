"""Every architecture, from every container, against transformers."""

import json

import numpy as np
import pytest

from metalrt import models, ops
from metalrt.models import layers
from metalrt.models._load import load_network
from tests.models import checkpoints
from tests.models.checkpoints import converted, tiny
from tests.models.checkpoints.editing import edit_folder
from tests.models.loading.support import assert_matches, logits_of, relative_error, weights_in

# Rounding the activations to 8 bits, and nothing else, moves these models' logits by up to 3.4e-2.
# That could hide a small fault, so the weights themselves are compared too.
QUANTISED = 5e-2
MODELS = {name: model for name, model in checkpoints.MODELS.items() if name != "granite"}
WITH_MLX = [name for name, model in MODELS.items() if model.mlx]
QUANTISED_FORMS = [(name, "mlx-quantised") for name in WITH_MLX]
QUANTISED_FORMS += [(name, form) for name, model in MODELS.items() for form in model.quantised]


def matrices(source, dev=None, **options):
    network = load_network(source, device=dev, **options).network
    return np.concatenate([x.dequantize().ravel() for x in weights_in(network)])


@pytest.mark.parametrize("name", MODELS)
def test_prefill_steps_and_further_turns(dev, name):
    assert_matches(tiny(name), name, dev, turns=(20, 1, 1, 5, 18))  # both sides of 16 rows


@pytest.mark.parametrize("name", MODELS)
def test_forks_batches_the_prefix_cache_and_drafts(name):
    layers.check(models.load(tiny(name)))


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].source == "released"])
def test_released_layout(name):
    assert_matches(checkpoints.released(name), name)


def test_lfm2_inside_its_model_with_vision():
    assert_matches(checkpoints.released("lfm2"), "lfm2")


def test_qwens_released_layout_has_tensors_that_text_does_not_need():
    index = checkpoints.released("qwen3_5") / "model.safetensors.index.json"
    stored = json.loads(index.read_text())["weight_map"]
    assert {"mtp.fc.weight", "model.visual.pos_embed.weight"} < stored.keys()


@pytest.mark.parametrize("name", [name for name in MODELS if MODELS[name].gguf is not None])
def test_gguf(name):
    assert_matches(converted(name, "f32.gguf"), name)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_ggufs_orders_of_rows_and_heads_on_each_device(dev, name):
    assert_matches(converted(name, "f32.gguf"), name, dev)


@pytest.mark.parametrize("name", WITH_MLX)
def test_mlx(name):
    assert_matches(converted(name, "mlx"), name)


def test_gguf_with_fused_tensors_and_in_several_files():
    assert_matches(converted("llama", "fused.gguf"), "llama")
    assert_matches(converted("qwen2", "fused.gguf"), "qwen2")
    assert_matches(converted("qwen3_5_moe", "fused-00001-of-00002.gguf"), "qwen3_5_moe")


def assert_matches_its_dequantised_weights(name, form, dev=None):
    tokens, _ = checkpoints.expected(name)
    source, exact = converted(name, form), converted(name, f"exact-{form}")
    np.testing.assert_allclose(matrices(source, dev), matrices(exact), rtol=0, atol=1e-6)
    found = logits_of(source, tokens, dev, turns=(20, 1))
    assert relative_error(found, logits_of(exact, tokens, turns=(21,))) < QUANTISED


@pytest.mark.parametrize(("name", "form"), QUANTISED_FORMS)
def test_quantised_files(name, form):
    assert_matches_its_dequantised_weights(name, form)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3_next", "mlx-quantised"),
        ("qwen3", "q8_0.gguf"),
        ("qwen3_5_moe", "mixed.gguf"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_quantised_files_on_each_device(dev, name, form):
    assert_matches_its_dequantised_weights(name, form, dev)


@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen3_next", "mlx-quantised"), ("qwen3_5_moe", "fused-00001-of-00002.gguf")],
)
def test_matrices_that_are_read_in_many_pieces(monkeypatch, name, form):
    sources = converted(name, form), tiny(name)
    whole = [matrices(source) for source in sources]
    monkeypatch.setattr("metalrt.models._checkpoints.tensors._PIECE_BYTES", 1)
    for source, expected in zip(sources, whole, strict=True):
        assert np.array_equal(matrices(source), expected)


@pytest.mark.parametrize("quantize", ["Q8_0", "Q4_0"])
def test_quantize_spares_the_routers_and_keeps_8_bits_in_the_head(tmp_path, quantize):
    def round_matrices(tensors):
        for name, values in tensors.items():
            if values.ndim == 2 and not name.endswith("gate.weight"):
                kind = "Q8_0" if name == "lm_head.weight" else quantize
                tensors[name] = ops.Weight.from_array(values, quantize=kind).dequantize()

    source = edit_folder(tiny("qwen3_next"), tmp_path / "source", num_experts_per_tok=5)
    rounded = edit_folder(source, tmp_path / "rounded", round_matrices)
    assert np.array_equal(matrices(source, quantize=quantize), matrices(rounded))
    tokens, _ = checkpoints.expected("qwen3_next")
    found = logits_of(source, tokens, quantize=quantize)
    assert relative_error(found, logits_of(rounded, tokens)) < QUANTISED
    sizes = [load_network(source, quantize=kind).network.nbytes for kind in (quantize, None)]
    assert sizes[0] < {"Q8_0": 0.32, "Q4_0": 0.2}[quantize] * sizes[1]


def test_the_cache_is_float32_only_for_float32_weights():
    def dtype(source, **options):
        return load_network(source, **options).network.caches[0].dtype

    assert dtype(tiny("qwen3")) == dtype(converted("qwen3", "f32.gguf")) == "float32"
    assert dtype(tiny("qwen3"), quantize="Q8_0") == "float16"
    assert dtype(converted("qwen3", "mlx-quantised")) == "float16"

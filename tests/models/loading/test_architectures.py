"""Every architecture, from every container, against transformers."""

import json

import numpy as np
import pytest

from metalrt import ops
from metalrt.models._load import load_network
from tests.models import checkpoints
from tests.models.checkpoints import ARCHITECTURES, converted, tiny
from tests.models.checkpoints.configs import CONFIGS
from tests.models.checkpoints.editing import edit_folder
from tests.models.loading.support import assert_matches, logits_of, relative_error

# Rounding the activations to 8 bits, and nothing else, moves these models' logits by up to 3.4e-2.
# That could hide a small fault, so the weights themselves are compared too.
QUANTISED = 5e-2


def matrices(source, dev=None, **options):
    network = load_network(source, device=dev, **options).network
    halves = [half for layer in network.layers for half in layer]
    fields = [value for owner in (network, *halves) for value in vars(owner).values()]
    found = [x for value in fields for x in (value if isinstance(value, tuple) else [value])]
    return np.concatenate([x.dequantize().ravel() for x in found if isinstance(x, ops.Weight)])


@pytest.mark.parametrize("name", CONFIGS)
def test_prefill_steps_and_further_turns(dev, name):
    assert_matches(tiny(name), name, dev, turns=(20, 1, 1, 5, 18))  # both sides of 16 rows


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_released_layout(name):
    folder = checkpoints.released(name)
    stored = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert {"mtp.fc.weight", "model.visual.pos_embed.weight"} < stored.keys()
    assert_matches(folder, name)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gguf(dev, name):
    assert_matches(converted(name, "f32.gguf"), name, dev)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_mlx(name):
    assert_matches(converted(name, "mlx"), name)


def test_gguf_with_fused_tensors_and_in_several_files():
    assert_matches(converted("llama", "fused.gguf"), "llama")
    assert_matches(converted("qwen3_5_moe", "fused-00001-of-00002.gguf"), "qwen3_5_moe")


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "mlx-quantised") for name in ARCHITECTURES),
        ("qwen3", "q8_0.gguf"),
        ("qwen3_5", "q8_0.gguf"),
        ("qwen3_5_moe", "mixed.gguf"),
    ],
)
def test_quantised_files_match_their_dequantised_weights(dev, name, form):
    tokens, _ = checkpoints.expected(name)
    source, exact = converted(name, form), converted(name, f"exact-{form}")
    np.testing.assert_allclose(matrices(source, dev), matrices(exact), rtol=0, atol=1e-6)
    found = logits_of(source, tokens, dev, turns=(20, 1))
    assert relative_error(found, logits_of(exact, tokens, turns=(21,))) < QUANTISED


@pytest.mark.parametrize("quantize", ["Q8_0", "Q4_0"])
def test_quantize_rounds_every_matrix_but_the_routers(tmp_path, quantize):
    def round_matrices(tensors):
        for name, values in tensors.items():
            if values.ndim == 2 and not name.endswith("gate.weight"):
                tensors[name] = ops.Weight.from_array(values, quantize=quantize).dequantize()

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

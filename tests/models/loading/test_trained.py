"""SmolLM2's trained weights, against transformers' float32 model of the same weights."""

import tracemalloc

import numpy as np
import pytest

import metalrt
from metalrt.models._load import load_network
from tests.models import checkpoints
from tests.models.loading.support import logits_of

pytestmark = pytest.mark.slow
BOUNDS = {"bfloat16": 1.7e-3, "Q8_0": 1e-2, "Q4_0": 1e-2, "Q4_K_M": 1e-2}


def source_of(kind):
    return checkpoints.SMOLLM2 if kind == "bfloat16" else checkpoints.smollm2(kind)


def mean_divergence(expected, found):
    p, q = (x - np.logaddexp.reduce(x, -1, np.float64, keepdims=True) for x in (expected, found))
    return (np.exp(p) * (p - q)).sum(-1).mean()


@pytest.mark.parametrize("kind", BOUNDS)
def test_divergence(kind):
    tokens, expected = checkpoints.smollm2_expected(kind)
    turns = (len(tokens) - 40, *[1] * 24, 8, 8)
    found = logits_of(source_of(kind), tokens, turns=turns)
    assert mean_divergence(expected, found) <= BOUNDS[kind]


def test_quantize_q4_0_loses_no_more_than_llama_cpps_file():
    tokens, expected = checkpoints.smollm2_expected("bfloat16")
    ours = logits_of(checkpoints.SMOLLM2, tokens, turns=(len(tokens),), quantize="Q4_0")
    theirs = checkpoints.smollm2_expected("Q4_0")[1]
    assert mean_divergence(expected, ours) <= 1.05 * mean_divergence(expected, theirs)


@pytest.mark.parametrize("kind", ["bfloat16", "Q4_K_M"])
def test_peak_memory_is_within_a_quarter_of_the_file(kind):
    source, dev = source_of(kind), metalrt.Device("cpu")
    load_network(source)  # for the imports
    tracemalloc.start()
    try:
        loaded = load_network(source, device=dev)
        _, host = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    file = loaded.files if loaded.files.is_file() else loaded.files / "model.safetensors"
    assert loaded.network.nbytes == pytest.approx(file.stat().st_size, rel=0.05)
    assert host + dev.counters.live_bytes <= 1.25 * file.stat().st_size

"""examples/decode_loop.py, on SmolLM2 and on a tiny model of random weights."""

import importlib
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from bridge.build import ROOT
from metalrt import models
from tests.support.extras import run_example

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "tie_word_embeddings": True,
}
SHAPES = {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
SHAPES |= {f"self_attn.{x}_proj": (64 if x in "kv" else 128, 128) for x in "qkvo"}
SHAPES |= {f"mlp.{x}_proj": (128, 128) for x in ("gate", "up", "down")}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("decode_loop")


def test_it_takes_the_best_tokens_with_one_replay_and_wait_each(example, dev, rng, tmp_path):
    shapes = {f"layers.{i}.{name}": shape for name, shape in SHAPES.items() for i in (0, 1)}
    shapes |= {"embed_tokens": (256, 128), "norm": (128,)}
    tensors = {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.1, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    prompt, model = [5, 17, 200], example.Llama(dev, tmp_path, context=9)

    before = dev.counters
    tokens = list(example.generate(model, prompt, 6))
    assert dev.counters.replays - before.replays == 1 + 6
    assert dev.counters.waits - before.waits <= 6

    judge = models.load(tmp_path, quantize="Q8_0").decoder(context=16).sequence()
    logits = judge.feed(prompt + tokens[:-1], all_logits=True)[2:]
    assert len(set(tokens)) > 3
    assert (logits.max(axis=1) - logits[range(6), tokens] < 0.1 * logits.std()).all()


def test_the_command_answers():
    question = "What is the capital of France?"
    assert "Paris" in run_example("decode_loop.py", question, "--temperature=0.2", "--tokens=12")

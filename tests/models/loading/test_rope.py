"""RoPE's kinds and spellings, at real sizes, against transformers."""

import copy
from pathlib import Path

import numpy as np
import pytest

from metalrt.models._checkpoints.settings import Settings
from metalrt.models._layers.rope import from_settings
from tests.models.checkpoints.configs import CONFIGS

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
CASES = [
    ("llama", {}),
    ("llama", {"rope_theta": 100000, "rope_scaling": None}),
    ("llama", {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 2}}),
    ("llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}}),
    ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN}),
    ("qwen3", {"rope_parameters": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}}),
    ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e6, "attention_factor": 1.5}}),
    ("qwen3_next", {"rope_theta": 1e7, "partial_rotary_factor": 0.5}),
    ("qwen3_next", {"rope_parameters": YARN | {"rope_theta": 1e7, "partial_rotary_factor": 0.25}}),
]


def config_of(name, settings):
    sizes = {key: value for key, value in CONFIGS[name].items() if key != "rope_parameters"}
    return sizes | settings | {"head_dim": 128, "max_position_embeddings": 131072}


def rotation_of(name, settings):
    config = Settings(Path("config.json"), config_of(name, settings))
    return from_settings(config, 128, 0.25 if name == "qwen3_next" else None)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_frequencies_and_scale(name, settings):
    import transformers
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRotaryEmbedding

    config = copy.deepcopy(config_of(name, settings))
    theirs = Qwen3NextRotaryEmbedding(transformers.AutoConfig.for_model(**config))
    ours = rotation_of(name, settings)
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-6)
    assert ours.scale == pytest.approx(theirs.attention_scaling)


def test_deepseeks_attn_factor_cancels_yarns_scale():
    scaling = YARN | {"attn_factor": 0.8782488562869419}  # DeepSeek-R1-0528-Qwen3-8B
    assert rotation_of("qwen3", {"rope_scaling": scaling}).scale == pytest.approx(1)


def test_scaling_added_in_the_older_place_keeps_the_base():
    base = {"rope_theta": 1e7, "partial_rotary_factor": 0.5}
    added = {"rope_parameters": base | {"rope_type": "default"}, "rope_scaling": YARN}
    expected = rotation_of("qwen3_next", {"rope_parameters": base | YARN})
    np.testing.assert_array_equal(rotation_of("qwen3_next", added).frequencies, expected[0])

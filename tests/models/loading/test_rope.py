"""RoPE's kinds and spellings, at real sizes, against transformers."""

import copy
from pathlib import Path

import numpy as np
import pytest

from metalrt.models._checkpoints.config import read_config
from metalrt.models._checkpoints.settings import Settings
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


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_frequencies_and_scale(name, settings):
    import transformers
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRotaryEmbedding

    sizes = {key: value for key, value in CONFIGS[name].items() if key != "rope_parameters"}
    config = sizes | settings | {"head_dim": 128, "max_position_embeddings": 131072}
    theirs = Qwen3NextRotaryEmbedding(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    ours = read_config(Settings(Path("config.json"), config)).rotation
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-6)
    assert ours.scale == pytest.approx(theirs.attention_scaling)

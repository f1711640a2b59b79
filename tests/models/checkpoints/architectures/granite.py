"""Granite, which examples/granite.py adds."""

from tests.models.checkpoints.recipe import COMMON, Tiny

_GRANITE = COMMON | {
    "model_type": "granite",
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "head_dim": 16,  # its GGUF has no other size than hidden_size / heads
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
MODELS = {"granite": Tiny(_GRANITE, None)}

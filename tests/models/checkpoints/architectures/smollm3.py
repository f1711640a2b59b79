from tests.models.checkpoints.recipe import COMMON, Tiny

_SMOLLM3 = COMMON | {
    "model_type": "smollm3",
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "num_hidden_layers": 4,
    "pad_token_id": None,
}
MODELS = {"smollm3": Tiny(_SMOLLM3)}

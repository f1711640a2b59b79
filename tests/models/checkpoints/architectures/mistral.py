from tests.models.checkpoints.recipe import COMMON, Tiny

_MISTRAL = COMMON | {
    "model_type": "mistral",
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "sliding_window": 8,
}
_MINISTRAL = _MISTRAL | {
    "model_type": "ministral",
    "layer_types": ["full_attention", "sliding_attention"],
}


def _save_released(model, folder):
    from tests.models.checkpoints.multimodal import save_released

    model.config.architectures = None  # as released, which makes the GGUF say mistral3, not llama
    save_released(model, folder, "mistral3", {"model_type": "pixtral", "head_dim": 16})


# A GGUF file does not keep the window.
MODELS = {
    "mistral": Tiny(_MISTRAL, gguf=None),
    "ministral": Tiny(_MINISTRAL, None, None),
    "mistral3": Tiny(_MISTRAL | {"sliding_window": None}, write=_save_released, source="released"),
}

from tests.models.checkpoints.recipe import COMMON, Tiny

# The MLP's width is adjusted from 200 to 160. mlx-lm needs block_dim, and has no head_dim.
_LFM2 = {key: value for key, value in COMMON.items() if key not in ("head_dim", "rms_norm_eps")} | {
    "model_type": "lfm2",
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "intermediate_size": 200,
    "block_multiple_of": 32,
    "block_dim": 64,
    "norm_eps": 1e-3,
}


def _save_released(model, folder):
    from tests.models.checkpoints.multimodal import save_released

    save_released(model, folder, "lfm2_vl", {"model_type": "siglip2_vision_model"})


MODELS = {"lfm2": Tiny(_LFM2, write=_save_released)}

from tests.models.checkpoints.recipe import COMMON, Tiny

# mlx-lm takes a head's size to be hidden_size / heads. As released, the window is switched off.
_QWEN2 = COMMON | {
    "model_type": "qwen2",
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "sliding_window": 8,
    "max_window_layers": 1,
}


def _as_transformers_4_wrote_it(_, folder):
    from tests.models.checkpoints.editing import edit_folder

    older = {"layer_types": None, "sliding_window": 8, "rope_parameters": None, "rope_theta": 500.0}
    for form in ("plain", "chat"):
        edit_folder(folder / "plain", folder / "older", **older)
        (folder / "older" / "config.json").replace(folder / form / "config.json")


def _fuse(source, folder):
    from tests.models.checkpoints import conversions

    conversions.fused(source, folder)


MODELS = {
    "qwen2": Tiny(_QWEN2, write=_as_transformers_4_wrote_it, convert=_fuse),
    "qwen2_windowed": Tiny(
        _QWEN2 | {"use_sliding_window": True}, None, None, write=_as_transformers_4_wrote_it
    ),
}

from tests.models.checkpoints.recipe import COMMON, SCALED, Tiny

_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _fuse(source, folder):
    from tests.models.checkpoints import conversions

    conversions.fused(source, folder)


MODELS = {
    "llama": Tiny(
        COMMON | {"model_type": "llama", "rope_parameters": SCALED | _LLAMA3},
        mlx=(4, 64),
        convert=_fuse,
    )
}

from tests.models.checkpoints.recipe import COMMON, SCALED, Tiny

_QWEN3 = COMMON | {
    "model_type": "qwen3",
    "rope_parameters": SCALED | {"rope_type": "yarn"},
    "tie_word_embeddings": True,
}


def _quantise(source, folder):
    from tests.models.checkpoints import conversions

    conversions.q8_0(source, folder)


MODELS = {"qwen3": Tiny(_QWEN3, mlx=(8, 32), convert=_quantise, quantised=("q8_0.gguf",))}

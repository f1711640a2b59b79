from tests.models.checkpoints.editing import edit_folder
from tests.models.checkpoints.recipe import COMMON, Tiny

_MOE = COMMON | {
    "model_type": "qwen3_moe",
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
# What GGUF cannot say: dense layers among the experts, and weights that do not sum to 1.
_MIXED = _MOE | {
    "num_hidden_layers": 4,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "norm_topk_prob": False,
}


def _as_released(_, folder):
    """mlx-lm knows only transformers 4's names for these."""
    edit_folder(folder / "plain", folder / "chat", num_experts=5, rope_theta=500.0)


MODELS = {"qwen3_moe": Tiny(_MOE, write=_as_released), "qwen3_moe_mixed": Tiny(_MIXED, None, None)}

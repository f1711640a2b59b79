"""gpt-oss. Its experts' weights are ones that MXFP4 holds exactly, so every form has the same."""

import numpy as np

from tests.models.checkpoints.editing import edit_folder
from tests.models.checkpoints.recipe import COMMON, SCALED, Tiny

_GPT_OSS = COMMON | {
    "model_type": "gpt_oss",
    "rope_parameters": SCALED | {"rope_type": "yarn", "truncate": False},
    "intermediate_size": 96,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
}
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FORMS = "mxfp4", "mxfp4.gguf", "mlx-mxfp4"


def _blocks(name, shape):
    """Codes [E, N, K / 32, 32] and exponents [E, N, K / 32], for a parameter [E, K, N]."""
    rng, (count, width, rows) = np.random.default_rng(list(name.encode())), shape
    # Some gates pass the limit of 7.
    least = 122 if "gate_up" in name else 120
    exponents = rng.integers(least, least + 3, (count, rows, width // 32), np.uint8)
    return rng.integers(0, 16, (*exponents.shape, 32), np.uint8), exponents


def _adjust(name, values):
    if name.endswith(("gate_up_proj", "down_proj")):
        codes, exponents = _blocks(name, values.shape)
        blocks = _FP4[codes] * 2.0 ** (exponents[..., None] - 127.0)
        return blocks.reshape(*blocks.shape[:2], -1).swapaxes(1, 2)
    return values + 3 if name.endswith("sinks") else values


def _to_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        codes, exponents = _blocks(name, tensors.pop(name).shape)
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = exponents


def _convert(source, folder):
    import mlx_lm

    from tests.models.checkpoints import llama_cpp

    # Every expert is chosen, since rounding would swap close ones. mlx-lm needs the older keys.
    older = {"rope_theta": 500.0, "rope_scaling": _GPT_OSS["rope_parameters"]}
    exact = edit_folder(source, folder / "exact", num_experts_per_tok=5, **older)
    marked = {"quantization_config": {"quant_method": "mxfp4"}}
    released = edit_folder(exact, folder / "mxfp4", _to_mxfp4, **marked)
    llama_cpp.convert(released, folder / "mxfp4.gguf", "--outtype=f32")
    mlx_lm.convert(str(released), str(folder / "mlx-mxfp4"))
    for form in _FORMS:
        (folder / f"exact-{form}").symlink_to("exact")


# mlx-lm converts only the released form.
MODELS = {"gpt_oss": Tiny(_GPT_OSS, None, adjust=_adjust, convert=_convert, quantised=_FORMS)}

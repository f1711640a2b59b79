"""Random draft checkpoints, written by the `dflash` package. No trained one can be downloaded."""

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from safetensors.torch import save_file
from transformers import Qwen3Config


def write_draft(folder, vocabulary, width, target_depth, version=2, dtype="float32", **changes):
    """Writes a draft for a target of these sizes, and returns it in float32, as it was rounded.

    `changes` are settings of config.json; those under `dflash_config` are merged with the usual.
    """
    own = {
        "block_size": 4,
        "mask_token_id": vocabulary - 1,
        "target_layer_ids": [0, target_depth - 1],
    }
    if version == 2:
        own |= {"conv_kernel_size": 2, "conv_group_size": 16}
        own |= {"selector_rank": 8, "selector_top_k": 6}
    kind = DFlash2DraftModel if version == 2 else DFlashDraftModel
    settings = {
        "architectures": [kind.__name__],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_target_layers": target_depth,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 7,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "intermediate_size": 96,
        "rms_norm_eps": 1e-4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    }
    own = {k: v for k, v in (own | changes.pop("dflash_config", {})).items() if v is not None}
    config = Qwen3Config(**settings | changes, dflash_config=own)
    model = kind(config).eval().requires_grad_(False)

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if "norm" in name or "base_kernel" in name:
            values = 0.8 + 0.3 * values
        elif "codebook" not in name:
            values *= (0.3 if "kernel_projection" in name else 1) / parameter.shape[1] ** 0.5
        values = values.to(getattr(torch, dtype))
        parameter.copy_(values)
        tensors[name.replace("_codebook.weight", "_codebook")] = values
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model

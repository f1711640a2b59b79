"""Qwen4. The indexer keeps 3 blocks, so all but the first 15 tokens attend sparsely."""

import json

from tests.models.checkpoints.architectures import qwen3_5
from tests.models.checkpoints.recipe import Tiny

_MOE = qwen3_5.MODELS["qwen3_5_moe"].config | {
    "model_type": "qwen4_moe_text",
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 7,  # so many that scores seldom tie at 0, where torch's order is unknown
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
_NGRAMS = {
    "ple_layer_ids": [3],
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 16,
    "split_ngram_parts": 4,
    "eos_token_id": 86,  # which is among the test's tokens
}
_EXP = _MOE | _NGRAMS | {"model_type": "qwen4_exp_text"}
# What GGUF cannot say: two tables, longer n-grams, SiLU's gate, and weights that do not sum to 1.
_MOE |= _NGRAMS | {
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 48,
    "ngram_size": 4,
    "heads_per_ngram": 2,
    "ple_conv_kernel_size": 3,
    "output_gate_type": None,
    "norm_topk_prob": False,
    "indexer_compress_ratio": 2,
}
_DENSE = {key: value for key, value in _EXP.items() if "expert" not in key and key not in _NGRAMS}
_DENSE |= {"model_type": "qwen4_text", "eos_token_id": 0, "indexer_head_dim": 256}
del _DENSE["moe_intermediate_size"]


def _save_answer(model, folder):
    """A prompt of 85 tokens, 14 greedy tokens after it, and the logits of them all."""
    import numpy as np
    import torch

    tokens = np.random.default_rng(1).integers(0, 320, 85).tolist()
    tokens[63] = tokens[70] = tokens[71] = model.config.eos_token_id
    for _ in range(14):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    np.savez(folder / "answer.npz", tokens=tokens, logits=model(torch.tensor([tokens])).logits[0])


def _save_released(model, folder):
    """As Qwen3.5, but with the table in shards, and with the sparse layers called full."""
    import torch
    import transformers

    from tests.models.checkpoints.originals import save_tokenizer

    _save_answer(model, folder)
    folder /= "released"
    config = transformers.AutoConfig.for_model(
        "qwen4_exp", text_config=model.config.to_dict(), vision_config=qwen3_5._VISION
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    whole.save_pretrained(folder, max_shard_size="400KB")
    save_tokenizer(folder)
    saved = json.loads((folder / "config.json").read_text())
    saved["text_config"]["layer_types"] = _EXP["layer_types"]
    (folder / "config.json").write_text(json.dumps(saved))


def _quantise(source, folder):
    from tests.models.checkpoints import conversions, llama_cpp

    llama_cpp.convert(source, folder / "q8_0.gguf", "--outtype=q8_0", "--no-mtp")
    conversions.dequantize(folder / "q8_0.gguf")


MODELS = {
    "qwen4_exp": Tiny(
        _EXP, None, ("--no-mtp",), qwen3_5.less_one, _save_released, "released", _quantise
    ),
    "qwen4_moe": Tiny(_MOE, None, None, qwen3_5.less_one, _save_answer),
    "qwen4": Tiny(_DENSE, None, None, qwen3_5.less_one, _save_answer),
}

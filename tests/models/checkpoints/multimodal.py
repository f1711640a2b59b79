"""Puts a tiny text model inside a model with vision, as its makers release it."""

import torch
import transformers

from tests.models.checkpoints.originals import save_tokenizer

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def save_released(model, folder, model_type, vision):
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=model.config.to_dict(),
        vision_config=_VISION | {"num_attention_heads": 2} | vision,
        tie_word_embeddings=model.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    whole.save_pretrained(folder / "released", max_shard_size="400KB")
    save_tokenizer(folder / "released")

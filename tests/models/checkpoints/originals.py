"""Builds the tiny models with transformers, and records its logits."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests.models.checkpoints.configs import CONFIGS
from tests.models.checkpoints.editing import edit_folder

_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "out_hidden_size": 64,
}


def new_model(config):
    """Weights of order 1, with norms and decays far from their defaults and from each other."""
    rng = np.random.default_rng(0)  # torch's numbers depend on its version and the processor
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(config)), dtype=torch.float32
    )
    hybrid = "linear_num_key_heads" in config
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("norm.weight"):
            # No threshold on the mean can tell whether these have had their 1 added.
            gain = 0.27 if "0.post_attention" in name else 1.9 if "0.input" in name else 0.94
            offset = 1 if hybrid and "linear_attn" not in name else 0
            values = gain * rng.uniform(0.6, 1.4, weight.shape) - offset
        elif weight.ndim == 1:
            values = rng.uniform(-3, 0.5, weight.shape)
        else:
            values = rng.normal(0, weight.shape[-1] ** -0.5, weight.shape)
        weight.copy_(torch.from_numpy(values))
    return model.eval()


def save_tokenizer(folder):
    """ChatML, with a byte-level BPE of 300 tokens. The config ends at 0, and the tokenizer at 2."""
    split = tokenizers.pre_tokenizers
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = split.Sequence(
        [split.Digits(individual_digits=True), split.ByteLevel(add_prefix_space=False)]
    )
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=split.ByteLevel.alphabet(),
    )
    text = "The user asks why the sky is blue, and the assistant answers that air scatters light."
    bpe.train_from_iterator([text], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=_CHAT
    ).save_pretrained(folder)


def save_released(model, folder):
    """As Qwen3.5 was released: inside a model with vision, with stacked experts, and with MTP."""
    text = model.config
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict() | {"mtp_num_hidden_layers": 1},
        vision_config=_VISION,
        tie_word_embeddings=text.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model.load_state_dict(model.model.state_dict())
    whole.lm_head.load_state_dict(model.lm_head.state_dict())
    whole.save_pretrained(folder, save_original_format=False, max_shard_size="400KB")
    save_tokenizer(folder)

    width = text.hidden_size
    mtp = {f"mtp.layers.0.{k}": v.clone() for k, v in model.model.layers[1].state_dict().items()}
    mtp["mtp.fc.weight"] = torch.ones(width, 2 * width)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp[f"mtp.{norm}.weight"] = torch.ones(width)
    save_file(mtp, folder / "model-mtp.safetensors", {"format": "pt"})
    path = folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"] |= dict.fromkeys(mtp, "model-mtp.safetensors")
    path.write_text(json.dumps(index))


def build(root):
    tokens = np.random.default_rng(0).integers(0, 320, 45)
    for name, config in CONFIGS.items():
        model, folder = new_model(config), root / name
        model.save_pretrained(folder / "plain")
        # mlx-lm reads Qwen3-Next's RoPE only where transformers 4 put it.
        older = {"rope_theta": 300.0, "partial_rotary_factor": 0.25, "rope_parameters": None}
        settings = older if name == "qwen3_next" else {}
        save_tokenizer(edit_folder(folder / "plain", folder / "chat", **settings))
        if name.startswith("qwen3_5"):
            save_released(model, folder / "released")
        logits = model(torch.from_numpy(tokens)[None]).logits[0]
        np.savez(folder / "expected.npz", tokens=tokens, logits=logits.numpy())


if __name__ == "__main__":
    build(Path(sys.argv[1]))

"""Builds the tiny models with transformers, and records its logits."""

import copy
import sys

import numpy as np
import tokenizers
import torch
import transformers

from tests.models import checkpoints
from tests.models.checkpoints.configs import MODELS
from tests.models.checkpoints.editing import edit_folder

_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def new_model(config, adjust):
    """Weights of order 1, with norms and decays far from their defaults and from each other."""
    rng = np.random.default_rng(0)  # torch's numbers depend on its version and the processor
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(config)), dtype=torch.float32
    )
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith("norm.weight"):
            # No threshold on the mean can tell whether these have had their 1 added.
            gain = 0.27 if "0.post_attention" in name else 1.9 if "0.input" in name else 0.94
            values = gain * rng.uniform(0.6, 1.4, weight.shape)
        elif name.endswith((".bias", "proj_bias")):
            values = rng.normal(0, 0.5, weight.shape)
        elif weight.ndim == 1:
            values = rng.uniform(-3, 0.5, weight.shape)
        else:
            values = rng.normal(0, weight.shape[-1] ** -0.5, weight.shape)
        adjusted = adjust(name, values)
        weight.copy_(torch.from_numpy(values if adjusted is None else adjusted))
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


def build(name, folder):
    recipe, tokens = MODELS[name], np.random.default_rng(0).integers(0, 320, 45)
    model = new_model(recipe.config, recipe.adjust)
    model.save_pretrained(folder / "plain")
    save_tokenizer(edit_folder(folder / "plain", folder / "chat"))
    logits = model(torch.from_numpy(tokens)[None]).logits[0]
    np.savez(folder / "expected.npz", tokens=tokens, logits=logits.numpy())
    recipe.write(model, folder)


if __name__ == "__main__":
    checkpoints.build_stale("originals", build, first=sys.argv[1])

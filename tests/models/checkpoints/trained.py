"""Quantises SmolLM2 with llama.cpp, and records transformers' float32 logits for each file."""

import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import torch
import transformers

from tests.models.checkpoints import SMOLLM2, llama_cpp

_CHAT = [
    {
        "role": "user",
        "content": "Why is the sky blue? Then write a function that adds two numbers.",
    },
    {
        "role": "assistant",
        "content": "Sunlight holds every colour, and the molecules of the air scatter its short "
        "waves far more than its long ones. Blue light therefore reaches us from all over the sky, "
        "while at sunset, after a longer path, mostly red is left.\n\nHere is the function:\n\n"
        "```python\ndef add(a, b):\n    return a + b\n\nprint(add(17, 25))  # 42\n```",
    },
]


def _load_weights(model, path):
    """Puts a GGUF file's weights into transformers' model."""
    import gguf

    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, (".weight",))]
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, config.head_dim // 2, 2, config.hidden_size).swapaxes(1, 2)
        weight.copy_(torch.tensor(values.reshape(weight.shape)))


def build(root):
    wanted = ["*.json", "model.safetensors"]
    folder = huggingface_hub.snapshot_download(
        SMOLLM2, allow_patterns=wanted, ignore_patterns="*/*"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(_CHAT, return_dict=True, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.requires_grad_(False)

    def record(kind):
        np.savez(root / f"{kind}.npz", tokens=tokens[0], logits=model(tokens).logits[0])

    record("bfloat16")
    llama_cpp.convert(folder, root / "whole.gguf", "--outtype=f16")
    for kind in ("Q8_0", "Q4_0", "Q4_K_M"):
        llama_cpp.quantize(root / "whole.gguf", root / f"{kind}.gguf", kind)
        _load_weights(model, root / f"{kind}.gguf")
        record(kind)
    (root / "whole.gguf").unlink()


if __name__ == "__main__":
    build(Path(sys.argv[1]))

"""How a checkpoint asks to be sampled."""

import math

from metalrt.models._checkpoints.settings import Settings
from metalrt.models._gguf import Header

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FILTERS = ("top_k", "top_p", "min_p")
# Each setting's key under `general.sampling`, and llama.cpp's value where a file has none.
_GGUF = {
    "temperature": ("temp", 0.8),
    "top_k": ("top_k", 40),
    "top_p": ("top_p", 0.95),
    "min_p": ("min_p", 0.05),
    "repetition_penalty": ("penalty_repeat", None),
}


def sampling_defaults(generation: Settings) -> dict[str, object]:
    """Keywords for `Sampling`, which checks their ranges, from a generation_config.json."""
    temperature = generation.values.get("temperature")
    samples = generation.choice("do_sample", temperature is not None, True, False)
    found: dict[str, object] = {"temperature": 1.0} if samples and temperature != 0 else {}
    for key in (*_PENALTIES, *(("temperature", *_FILTERS) if found else ())):
        value = generation.values.get(key, 0)
        if isinstance(value, bool) or not isinstance(value, int | float):
            generation.refuse(key, "be a number")
        # Files switch a setting off with 0, top_k also with -1, and repetition also with 1.
        if value not in (0, {"top_k": -1, "repetition_penalty": 1}.get(key)):
            found[key] = int(value) if key == "top_k" and value % 1 == 0 else value
    if banned := generation.items("suppress_tokens", int):
        found["logit_bias"] = dict.fromkeys(banned, -math.inf)
    return found


def gguf_sampling_defaults(header: Header) -> dict[str, object]:
    names = {key: f"general.sampling.{name}" for key, (name, _) in _GGUF.items()}
    values = {key: header.metadata.get(names[key], usual) for key, (_, usual) in _GGUF.items()}
    values["suppress_tokens"] = header.metadata.get("tokenizer.ggml.suppress_tokens")
    return sampling_defaults(Settings(header.path, values, names))

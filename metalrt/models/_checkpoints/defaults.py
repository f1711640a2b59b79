"""How a checkpoint asks to be sampled."""

from metalrt.models._checkpoints.settings import Settings

_FILTERS = ("top_k", "top_p", "min_p")


def sampling_defaults(generation: Settings) -> dict[str, float]:
    """Keywords for `Sampling`, from settings named as in generation_config.json."""
    # Files switch a setting off with 0, and top_k also with -1.
    given = {key for key, value in generation.values.items() if value not in (0, -1)}
    keys = ["repetition_penalty", "presence_penalty"]
    found: dict[str, float] = {}
    if generation.choice("do_sample", "temperature" in given, True, False):
        keys += ["temperature", *_FILTERS]
        if "temperature" not in generation:
            found["temperature"] = 1.0
    for key in given.intersection(keys):
        found[key] = generation.size(key) if key == "top_k" else generation.number(key)
    return found

"""The settings that nearly every transformer has."""

from collections.abc import Sequence
from typing import NamedTuple

from metalrt.models._checkpoints.settings import FULL, MAX_LAYERS, SLIDING, Settings

MAX_HEAD_SIZE = 256


class Sizes(NamedTuple):
    """`hidden` is the length of the residual stream, and `eps` that of the norms."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float

    @staticmethod
    def read(config: Settings) -> "Sizes":
        """From the keys of Llama's config.json."""
        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        kv_heads = config.size("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"divide the {heads} heads")
        return Sizes(
            hidden,
            config.size("num_hidden_layers", most=MAX_LAYERS),
            heads,
            kv_heads,
            config.size("head_dim", hidden // heads, most=MAX_HEAD_SIZE),
            config.number("rms_norm_eps", 1e-6),
        )


def layer_types(config: Settings, known: Sequence[str], default: Sequence[str]) -> Sequence[str]:
    """Each layer's kind, which is one of `known`. `default` has one for each layer too."""
    kinds = config.items("layer_types", str) if "layer_types" in config else default
    if len(kinds) != len(default) or not set(kinds) <= set(known):
        config.refuse("layer_types", f"be {' or '.join(known)} for each of {len(default)} layers")
    return kinds


def windows(config: Settings, slides: Sequence[bool], default: int) -> list[int | None]:
    """Each layer's sliding window, or None. A `sliding_window` of null switches them all off.

    Args:
        slides: Which layers have it, unless `layer_types` says.
        default: Its size, if the config leaves that out.
    """
    kinds = layer_types(config, (FULL, SLIDING), [SLIDING if x else FULL for x in slides])
    if "sliding_window" in config.nulls or SLIDING not in kinds:
        return [None] * len(kinds)
    return [config.size("sliding_window", default) if kind == SLIDING else None for kind in kinds]

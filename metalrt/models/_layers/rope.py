"""The frequencies of rotary position embedding, for each kind of scaling."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.weights import Weights

# Text has equal positions on all of mRoPE's axes, so its sections change nothing.
_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_COMMON |= {"mrope_section", "mrope_interleaved", "original_max_position_embeddings"}
_KINDS = {
    "default": {"factor"},
    "linear": {"factor"},
    "proportional": set(),
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "attn_factor", "beta_fast", "beta_slow", "truncate"},
}
_DIVISORS = "rope_freqs.weight"  # which is how GGUF says Llama 3's scaling


class Rotation(NamedTuple):
    """The arguments of an `ops.Rope` that layers share."""

    frequencies: NDArray[np.float64]
    scale: float = 1.0
    interleaved: bool = False

    @staticmethod
    def read(
        config: Settings, weights: Weights, head_size: int, share: float | None = None
    ) -> "Rotation":
        """`share` is the part of a head that turns by default, where only a part may."""
        frequencies, scale, _ = from_settings(config, head_size, share)
        if _DIVISORS in weights:
            divisors = weights.values(_DIVISORS, len(frequencies))
            if not (divisors > 0).all():
                raise weights.error(_DIVISORS, "must be positive")
            frequencies = frequencies / divisors
        return Rotation(frequencies, scale, config.choice("gguf_interleaved", False, True))


def from_settings(config: Settings, head_size: int, share: float | None = None) -> Rotation:
    context = config.size("max_position_embeddings")
    outer = {key: value for key, value in config.values.items() if key in _COMMON}
    # Before transformers 5 the scaling stood apart, and model cards still say to add it so. It then
    # wins, but the base that the newer section gives must not be lost.
    newer = config.section("rope_parameters").values
    inner = config.section("rope_scaling").values or newer
    base = {key: newer[key] for key in newer.keys() & {"rope_theta", "partial_rotary_factor"}}
    rope = Settings(config.path, outer | base | inner, config.names)
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", *_KINDS)
    for key in sorted(inner.keys() - _COMMON - _KINDS[kind]):
        rope.refuse(key, f"be absent from RoPE of the kind {kind!r}")

    part = "partial_rotary_factor"
    share = 1.0 if kind == "proportional" else share
    size = int(head_size * (rope.number(part, share) if share else rope.choice(part, 1.0)) + 1e-6)
    if size % 2 or not 0 < size <= head_size:
        rope.refuse(part, f"turn an even number of a head's {head_size} elements")
    theta = rope.number("rope_theta", 10000.0)
    if theta <= 1:
        rope.refuse("rope_theta", "be above 1")
    if kind == "proportional":  # the pairs span the whole head, and the slow ones stand still
        steps = np.arange(0.0, head_size, 2)
        return Rotation(theta ** (steps / -head_size) * (steps < size))
    frequencies = theta ** (np.arange(0.0, size, 2) / -size)
    if kind == "default":
        return Rotation(frequencies)

    factor, scale = rope.number("factor"), 1.0
    trained = rope.size("original_max_position_embeddings", context)
    slowed = np.ones_like(frequencies)  # how far each goes towards frequency / factor
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            rope.refuse("high_freq_factor", f"be above low_freq_factor, {low}")
        slowed = (high - trained * frequencies / math.tau) / (high - low)
    elif kind == "yarn":
        slowed = _yarn_ramp(rope, size, theta, trained)
        # attn_factor is from YaRN's own code, and vLLM reads it, though transformers does not.
        usual = (1 + 0.1 * math.log(max(factor, 1))) * rope.number("attn_factor", 1)
        scale = rope.number("attention_factor", usual)
    return Rotation(frequencies * (1 + slowed.clip(0, 1) * (1 / factor - 1)), scale)


def _yarn_ramp(rope: Settings, size: int, theta: float, trained: int) -> NDArray[np.float64]:
    """YaRN (Peng et al., 2023) slows the pairs that turn few times over the trained length."""

    def pair(turns: float) -> float:
        return size * math.log(trained / (math.tau * turns), theta) / 2

    first, last = pair(rope.number("beta_fast", 32)), pair(rope.number("beta_slow", 1))
    if rope.choice("truncate", True, False):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return (np.arange(size // 2, dtype=np.float64) - first) / (last - first or 0.001)


def context_length(config: Settings) -> int:
    """The positions that a model is for. YaRN that is added to a config multiplies them."""
    context = config.size("max_position_embeddings")
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return context
    trained = rope.size("original_max_position_embeddings", context)
    return max(context, min(int(trained * rope.number("factor")), 2**31 - 1))

"""Random arguments for the Gated DeltaNet ops, at the scales that a trained model has."""

from typing import NamedTuple

import numpy as np

from metalrt._dtypes import to_numpy
from metalrt.ops._gdn.layer import GDNWeights

_Array = np.ndarray


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


def _normal(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: str, scale: float = 1
) -> np.ndarray:
    return (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(to_numpy(dtype))


def transposed(array: np.ndarray) -> np.ndarray:
    """The same values, with the last two axes swapped in memory."""
    return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)


def conv_inputs(
    rng: np.random.Generator,
    shape: tuple[int, int, int],
    dtype: str = "float32",
    *,
    width: int = 4,
    history: int | None = None,
    slots: int | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x of this shape, weight and state."""
    rows, _, channels = shape
    state = (rows if slots is None else slots, channels, width if history is None else history)
    weight = _normal(rng, (channels, width), dtype, width**-0.5)
    return _normal(rng, shape, dtype), weight, _normal(rng, state, dtype)


def _state(rng: np.random.Generator, slots: int, heads: Heads) -> np.ndarray:
    return _normal(rng, (slots, *heads[1:]), "float32", 0.3)


def rule_inputs(
    rng: np.random.Generator,
    tokens: tuple[int, int],
    heads: Heads,
    dtype: str = "float32",
    *,
    slots: int | None = None,
) -> tuple[np.ndarray, ...]:
    """q, k, v, g, beta and state for `tokens` = (B, T). Keys have about unit length."""
    keys = (*tokens, heads.key_heads, heads.key_dim)
    gates = (*tokens, heads.value_heads)
    return (
        _normal(rng, keys, dtype),
        _normal(rng, keys, dtype, (heads.key_dim + 4) ** -0.5),
        _normal(rng, (*gates, heads.value_dim), dtype),
        -rng.exponential(0.1, gates).astype(np.float32),
        rng.uniform(0.05, 0.95, gates).astype(np.float32),
        _state(rng, tokens[0] if slots is None else slots, heads),
    )


def layer_inputs(
    rng: np.random.Generator,
    tokens: tuple[int, int],
    heads: Heads,
    dtype: str = "float32",
    *,
    width: int = 4,
    history: int | None = None,
    slots: int | None = None,
) -> tuple[_Array, _Array, _Array, _Array, GDNWeights, _Array, _Array]:
    """qkv, z, a, b, weights, conv_state and state for `tokens` = (B, T)."""
    shape, gates = (*tokens, heads.channels), (*tokens, heads.value_heads)
    qkv, conv, conv_state = conv_inputs(
        rng, shape, dtype, width=width, history=history, slots=slots
    )
    weights = GDNWeights(
        conv,
        rng.uniform(-4, 0, heads.value_heads).astype(np.float32),
        _normal(rng, (heads.value_heads,), dtype),
        rng.uniform(0.5, 1.5, heads.value_dim).astype(to_numpy(dtype)),
    )
    z = _normal(rng, (*gates, heads.value_dim), dtype)
    a, b = _normal(rng, gates, dtype), _normal(rng, gates, dtype)
    return qkv, z, a, b, weights, conv_state, _state(rng, len(conv_state), heads)

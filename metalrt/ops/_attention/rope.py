"""What attention does to q and k before it uses them."""

import dataclasses

from metalrt._types import Array, Numbers


@dataclasses.dataclass(frozen=True, eq=False)
class Rope:
    """An RMS norm of each head of q and k, and then the rotary embedding of Su et al.

    Attributes:
        frequencies: [F], a list or a float32 array on the op's device. Pair i of a head's first
            2 * F elements is turned by position * frequencies[i] radians, so zeros leave
            pairs as they are.
        interleaved: Pair i is elements 2 * i and 2 * i + 1, rather than i and i + F.
        scale: Multiplies the turned elements, as YaRN asks.
        q_norm, k_norm: [d], the gains of the norms, or None for no norm.
        eps: Added to the mean square in the norms.
        v_norm: Each head of v is normed too, without gains.
    """

    frequencies: Numbers
    interleaved: bool = False
    scale: float = 1.0
    q_norm: Array | None = None
    k_norm: Array | None = None
    eps: float = 1e-6
    v_norm: bool = False

"""How a sequence chooses its tokens."""

import dataclasses
import numbers

_LARGEST = 3.4e38  # of a float32
_SMALLEST = 1.2e-38
# For each setting: its kind, its least and greatest value, and those in words.
_RANGES = {
    "temperature": (numbers.Real, 0, _LARGEST, "finite and not negative"),
    "top_k": (numbers.Integral, 0, 2**31 - 1, "in 0..2147483647"),
    "top_p": (numbers.Real, 0, 1, "in 0..1"),
    "min_p": (numbers.Real, 0, 1, "in 0..1"),
    "presence_penalty": (numbers.Real, -_LARGEST, _LARGEST, "finite"),
    "repetition_penalty": (numbers.Real, _SMALLEST, _LARGEST, "finite and positive"),
    "seed": (numbers.Integral, -(2**63), 2**64 - 1, "an integer of 64 bits"),
}


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The settings of `ops.sample` for one call of `generate`. None turns a filter off.

    Attributes:
        temperature: 0 is greedy.
        presence_penalty, repetition_penalty: They count only the tokens that this call generates.
        seed: With the same seed, prompt and settings, and no draft, a device gives the same tokens.
    """

    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, low, high, words) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name != "temperature":
                continue
            if not isinstance(value, kind) or isinstance(value, bool):
                wanted = "an int" if kind is numbers.Integral else "a number"
                raise TypeError(f"Sampling: {name} must be {wanted}, got {value!r}")
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"Sampling: {name} must be {words}, got {value}")

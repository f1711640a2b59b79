"""How a sequence chooses its tokens."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping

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
    "frequency_penalty": (numbers.Real, -_LARGEST, _LARGEST, "finite"),
    "a token of logit_bias": (numbers.Integral, 0, 2**31 - 1, "in 0..2147483647"),
    "a value of logit_bias": (numbers.Real, -math.inf, _LARGEST, "finite, or -inf"),
    "seed": (numbers.Integral, -(2**63), 2**64 - 1, "an integer of 64 bits"),
}


def _check(name: str, value: float) -> None:
    kind, low, high, words = _RANGES[name]
    if isinstance(value, bool) or not issubclass(type(value), kind):
        wanted = "an int" if kind is numbers.Integral else "a number"
        raise TypeError(f"Sampling: {name} must be {wanted}, got {value!r}")
    if not low <= value <= high:
        raise ValueError(f"Sampling: {name} must be {words}, got {value}")


class _Unset(float):
    """A temperature of 0 that nobody asked for. It survives `dataclasses.replace`."""


_UNSET = _Unset(0)


class _Bias(Mapping[int, float]):
    """A checked copy that cannot change, and so has a hash."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        if not isinstance(bias, Mapping):
            raise TypeError(f"Sampling: logit_bias must be {{token: number}}, got {bias!r:.60}")
        for token, value in bias.items():
            _check("a token of logit_bias", token)
            _check("a value of logit_bias", value)
        self._bias = {int(token): float(value) for token, value in bias.items()}

    def __getitem__(self, token: int) -> float:
        return self._bias[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self._bias)

    def __len__(self) -> int:
        return len(self._bias)

    def __hash__(self) -> int:
        return hash(frozenset(self._bias.items()))

    def __repr__(self) -> str:
        return repr(self._bias)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How one call of `generate` chooses its tokens. None turns a setting off.

    Attributes:
        temperature: 0 is greedy. If it is not given, it is 1 with any of the filters `top_k`,
            `top_p` and `min_p`, and otherwise 0.
        presence_penalty, frequency_penalty: Subtracted from the logit of a token that this call has
            generated: once, and once for each time.
        repetition_penalty: Scales the logits of the tokens so far, the prompt's among them.
        seed: With the same seed, prompt and settings, and no draft, a device gives the same tokens.
        logit_bias: `{token: number}`, added to the logits. `-math.inf` bans a token.
    """

    temperature: float = _UNSET
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in _RANGES and (value is not None or name == "temperature"):
                _check(name, value)
        if isinstance(self.temperature, _Unset) and {self.top_k, self.top_p, self.min_p} != {None}:
            object.__setattr__(self, "temperature", 1.0)
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _Bias(self.logit_bias))


GREEDY = Sampling()

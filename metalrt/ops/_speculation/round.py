"""What the three ops of a speculative round share: their records, limits and sampling arguments."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from metalrt._plan.call import Call
from metalrt._plan.op import Argument, Role

MAX_LANES = 4096
MAX_ROWS = 64  # MAX_ROWS in shaders/speculation/params.h
MAX_CANDIDATES = 32  # one for each lane of a SIMD group
MAX_VOCABULARY = 2**30
FLOAT32_MAX = 3.4028234663852886e38

SAMPLING = (
    Argument("temperature", role=Role.SMALL, optional=True),
    Argument("uniforms", role=Role.SMALL, optional=True),
)


@dataclass(frozen=True, eq=False)
class Draft:
    """P proposed tokens for each of L lanes, and the distributions that they were drawn from."""

    tokens: Any
    """[L, P] int32; -1 from where a lane's draft ends."""
    candidates: Any
    """[L, P, C] int32: the tokens that each position chose among; -1 is padding."""
    probabilities: Any
    """[L, P, C] float32: the chance that each candidate had; one-hot in a greedy lane."""
    confidence: Any
    """[L, P] float32: the largest probability at temperature 1, for `verify_rows`."""


@dataclass(frozen=True, eq=False)
class Verdict:
    """What a round emits in each of L lanes of R rows."""

    keep: Any
    """[L] int32: 1 + the accepted drafts, ready for `Batch`."""
    tokens: Any
    """[L, R] int32: the `keep` new tokens, then -1."""
    anchors: Any
    """[L] int32: the last new token, which the next round starts from."""


def check_count(call: Call, name: str, what: str, count: int, low: int, high: int) -> None:
    if not low <= count <= high:
        call.refuse(name, f"have {low} to {high} {what}", count)


def check_logits(call: Call, name: str) -> tuple[int, int, int]:
    """Checks an [L, R, vocabulary] argument against the limits, and returns its shape."""
    lanes, rows, vocabulary = call.match(name, "L", "R", "vocabulary")
    check_count(call, name, "lanes", lanes, 0, MAX_LANES)
    check_count(call, name, "rows a lane", rows, 1, MAX_ROWS)
    check_count(call, name, "tokens in its vocabulary", vocabulary, 0, MAX_VOCABULARY)
    return lanes, rows, vocabulary


def check_sampling(call: Call, lanes: int, draws: int) -> None:
    call.per_item("temperature", lanes)
    call.match("uniforms", "L", draws)
    call.bound("uniforms", 0.0, 1 - 2**-53, "be in [0, 1)")
    if call.uniforms is None:
        call.bound("temperature", 0.0, 0.0, "be 0 unless uniforms are given")
    else:
        call.bound("temperature", 0.0, FLOAT32_MAX, "be finite and not negative")


def require_greedy(op: str, temperature: Any) -> None:
    """For a call without uniforms: refuses an array that could ask for sampling.

    The plan's bounds see numbers and lists, but never an array's values.
    """
    if isinstance(temperature, np.generic) or not hasattr(temperature, "shape"):
        return
    if not isinstance(temperature, np.ndarray) or temperature.any():
        raise ValueError(f"{op}: uniforms must be given with an array of temperatures, got None")

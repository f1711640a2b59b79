"""What the three ops of a speculative round share: their records, limits and sampling arguments."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from metalrt._plan.checks import per_item, refuse
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A
from metalrt.ops._speculation import kernels

MAX_LANES = 4096
MAX_VOCABULARY = 2**30
FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True, eq=False)
class Draft(Generic[A]):
    """P proposed tokens for each of L lanes, and the distributions that they were drawn from."""

    tokens: A
    """[L, P] int32; -1 from where a lane's draft ends."""
    candidates: A
    """[L, P, C] int32: the tokens that each position chose among; -1 is padding."""
    probabilities: A
    """[L, P, C] float32: the chance that each candidate had; one-hot in a greedy lane."""
    confidence: A
    """[L, P] float32: the largest probability at temperature 1, for `verify_rows`."""


@dataclass(frozen=True, eq=False)
class Verdict(Generic[A]):
    """What a round emits in each of L lanes of R rows."""

    keep: A
    """[L] int32: 1 + the accepted drafts, ready for `Batch`."""
    tokens: A
    """[L, R] int32: the `keep` new tokens, then -1."""
    anchors: A
    """[L] int32: the last new token, which the next round starts from."""


def check_count(array: Layout, what: str, count: int, low: int, high: int) -> None:
    if not low <= count <= high:
        refuse(array, f"have {low} to {high} {what}", count)


def check_logits(p: Planner, logits: Layout) -> tuple[int, int, int]:
    """Checks an [L, R, vocabulary] argument against the limits, and returns its shape."""
    lanes, rows, vocabulary = p.match(logits, "L", "R", "vocabulary")
    check_count(logits, "lanes", lanes, 0, MAX_LANES)
    check_count(logits, "rows a lane", rows, 1, kernels.MAX_ROWS)
    check_count(logits, "tokens in its vocabulary", vocabulary, 0, MAX_VOCABULARY)
    return lanes, rows, vocabulary


def check_sampling(
    p: Planner, temperature: Layout | None, uniforms: Layout | None, lanes: int, draws: int
) -> None:
    per_item(temperature, lanes)
    p.match(uniforms, "L", draws)
    p.bound(uniforms, 0.0, 1 - 2**-53, "be in [0, 1)")
    if uniforms is None:
        p.bound(temperature, 0.0, 0.0, "be 0 unless uniforms are given")
    else:
        p.bound(temperature, 0.0, FLOAT32_MAX, "be finite and not negative")


def require_greedy(op: str, temperature: object) -> None:
    """For a call without uniforms: refuses an array that could ask for sampling.

    The plan's bounds see numbers and lists, but never an array's values.
    """
    if isinstance(temperature, np.generic) or not hasattr(temperature, "shape"):
        return
    if not isinstance(temperature, np.ndarray) or temperature.any():
        raise ValueError(f"{op}: uniforms must be given with an array of temperatures, got None")

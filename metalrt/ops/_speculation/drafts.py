"""A draft, the verdict on it, and the limits on the logits that both come from."""

from dataclasses import dataclass
from typing import Generic

from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A
from metalrt.ops._sampling.settings import MAX_LANES, MAX_VOCABULARY, check_count
from metalrt.ops._speculation import kernels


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


def check_logits(p: Planner, logits: Layout) -> tuple[int, int, int]:
    """Checks an [L, R, vocabulary] argument against the limits, and returns its shape."""
    lanes, rows, vocabulary = p.match(logits, "L", "R", "vocabulary")
    check_count(logits, "lanes", lanes, 0, MAX_LANES)
    check_count(logits, "rows a lane", rows, 1, kernels.MAX_ROWS)
    check_count(logits, "tokens in its vocabulary", vocabulary, 0, MAX_VOCABULARY)
    return lanes, rows, vocabulary

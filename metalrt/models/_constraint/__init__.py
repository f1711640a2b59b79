"""Constrained decoding: which tokens may come next under a schema, a regex or a grammar."""

from metalrt.models._constraint.constraint import Constraint, json_rule
from metalrt.models._constraint.matcher import (
    AnyConstraint,
    Matcher,
    after_thinking,
    compute_together,
    open_matcher,
)
from metalrt.models._constraint.vocabulary import literal

__all__ = [
    "AnyConstraint",
    "Constraint",
    "Matcher",
    "after_thinking",
    "compute_together",
    "json_rule",
    "literal",
    "open_matcher",
]

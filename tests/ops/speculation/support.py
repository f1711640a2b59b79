"""Inputs for the ops of a speculative round, and their comparison with the references."""

import numpy as np

from metalrt import ops, reference
from metalrt._cases import map_arrays
from tests.ops.sampling.support import ROUNDING, floats, ints
from tests.support.arrays import assert_close, get, normal


def selector_inputs(rng, lanes, rows, vocabulary, rank, dtypes=("float32",) * 4):
    """logits, hidden, predecessor, successor, anchors; an edge weighs about as much as a logit."""
    scale = max(rank, 1) ** (-1 / 6)
    return (
        normal(rng, (lanes, rows, vocabulary), dtypes[0], 2.0),
        normal(rng, (lanes, rows, rank), dtypes[1], scale),
        normal(rng, (vocabulary, rank), dtypes[2], scale),
        normal(rng, (vocabulary, rank), dtypes[3], scale),
        rng.integers(max(vocabulary, 1), size=lanes, dtype=np.int32),
    )


def sampling(rng, lanes, draws):
    """Options that mix greedy lanes with sampling ones."""
    temperature = floats(np.resize([0.8, 0.0, 1.5, 0.3], lanes))
    return {"temperature": temperature, "uniforms": rng.random((lanes, draws), np.float32)}


def certain_draft(tokens):
    """A draft that was not sampled."""
    tokens = ints(tokens)
    ones = np.ones(tokens.shape, np.float32)
    return ops.Draft(tokens, tokens[..., None].copy(), ones[..., None].copy(), ones)


def likely_draft(rng, logits, width=16, agreement=0.85):
    """A draft among the target's best tokens, which mostly proposes the very best."""
    scores = np.nan_to_num(logits[:, :-1].astype(np.float32), nan=-np.inf)
    best = np.argsort(-scores, kind="stable")[..., :width]
    candidates = np.full((*scores.shape[:2], width), -1, np.int32)
    candidates[..., : best.shape[-1]] = best
    probabilities = floats(rng.dirichlet(np.ones(width), scores.shape[:2]))
    other = rng.integers(width, size=scores.shape[:2])
    choice = np.where(rng.random(other.shape) < agreement, 0, other)
    tokens = np.take_along_axis(candidates, choice[..., None], -1)[..., 0]
    return ops.Draft(tokens, candidates, probabilities, probabilities.max(-1))


def _as_given(value):
    return value


def check_select(put, *args, lay=_as_given, **options):
    """Runs `dflash2_select` into poisoned outputs, checks it, and returns the Draft on the host."""
    expected = reference.dflash2_select(*args, **options)
    out = _poisoned(put, expected, lay)
    assert ops.dflash2_select(*put(args), **put(options), out=out) is out
    draft = get(out)
    np.testing.assert_array_equal(draft.candidates, expected.candidates)
    np.testing.assert_array_equal(draft.tokens, expected.tokens)
    assert_close(draft.probabilities, expected.probabilities, 1e-5)
    assert_close(draft.confidence, expected.confidence, 1e-5)
    return draft


def check_rows(put, *args, lay=_as_given, **options):
    expected = reference.verify_rows(*args, **options)
    rows = get(ops.verify_rows(*put(args), **put(options), out=_poisoned(put, expected, lay)))
    np.testing.assert_array_equal(rows, expected)
    return rows.tolist()


def check_accept(put, logits, draft, lay=_as_given, **options):
    """Runs `accept` into poisoned outputs, checks it, and returns the Verdict on the host.

    A drawn token may be any with mass that a uniform within rounding of the given one would draw.
    """
    expected = low = high = reference.accept(logits, draft, **options)
    out = _poisoned(put, expected, lay)
    assert ops.accept(*put((logits, draft)), **put(options), out=out) is out
    verdict = get(out)
    if not np.array_equal(verdict.tokens, expected.tokens) and "uniforms" in options:
        last = np.arange(logits.shape[1]) == logits.shape[1] - 1
        low, high = (
            reference.accept(logits, draft, **options | {"uniforms": options["uniforms"] + shift})
            for shift in (-ROUNDING * last, ROUNDING * last)
        )
    np.testing.assert_array_equal(verdict.keep, expected.keep)
    np.testing.assert_array_equal(verdict.tokens, np.clip(verdict.tokens, low.tokens, high.tokens))
    for lane, (keep, token) in enumerate(zip(verdict.keep, verdict.anchors, strict=True)):
        assert token == verdict.tokens[lane, keep - 1]
        assert token == -1 or np.isfinite(float(logits[lane, keep - 1, token]))
    return verdict


def _poisoned(put, like, lay):
    def poison(array):
        integral = array.dtype.kind == "i"
        # -1 is a result that an op may have to write, so it is no poison here.
        return lay(np.full(array.shape, -7 if integral else np.nan, "i4" if integral else "f4"))

    return put(map_arrays(poison, like))

import re

import numpy as np
import pytest

from metalrt import ops, reference
from metalrt._cases import map_arrays
from tests.ops.sampling.support import floats, ints
from tests.support.arrays import FLOATS, cast, get
from tests.support.layouts import relaid


def check(put, logits, tokens, top, out=None):
    results = [get(x) for x in ops.logprobs(put(logits), put(tokens), top, out and put(out))]
    expected = reference.logprobs(logits, tokens, top)
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=1e-6, atol=2e-6)
    return results


def test_known_chances_and_ties(put):
    logits = np.log(floats([[0.125, 0.5, 0.125, 0.25]])) + 30
    own, best, tokens = check(put, logits, ints([3]), 3)
    np.testing.assert_allclose(np.exp([*own, *best[0]]), [0.25, 0.5, 0.25, 0.125], rtol=1e-5)
    assert tokens.tolist() == [[1, 3, 0]]


def test_tokens_and_rows_without_a_chance(put):
    logits = np.full((7, 2100), -np.inf, np.float32)
    logits[:5, :1500], logits[:5, [1600, 9]] = np.nan, 2.0
    logits[5, 3], logits[6, :5] = np.inf, np.nan
    own, best, tokens = check(put, logits, ints([9, 0, 2099, -1, 2100, 3, 0]), 3)
    np.testing.assert_allclose(own, [np.log(0.5), -np.inf, -np.inf, *[np.nan] * 4], rtol=1e-6)
    assert tokens.tolist() == [[9, 1600, -1]] * 5 + [[-1] * 3] * 2
    assert (best[tokens < 0] == -np.inf).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "top"), [((3, 1), 2), ((2, 3, 1031), 0), ((2, 2, 700), 5), ((1, 20_001), 20)]
)
def test_any_layout_matches_the_reference(put, rng, dtype, shape, top):
    logits, leading = cast(4 * rng.standard_normal(shape), dtype), shape[:-1]
    tokens = rng.integers(shape[-1], size=leading, dtype=np.int32)
    lists = np.zeros((*leading, top), np.float32)
    out = np.zeros(leading, np.float32), lists, lists.astype(np.int32)
    out = map_arrays(lambda x: relaid(rng, x, written=True), out)
    check(put, relaid(rng, logits), relaid(rng, tokens), top, out)


def test_a_real_vocabulary(put, rng):
    check(put, floats(3 * rng.standard_normal((1, 248_320))), ints([248_319]), 20)


@pytest.mark.parametrize(
    ("shape", "tokens", "top", "message"),
    [
        ((9,), 0, 0, "logits must have shape [L, vocabulary] or [L, R, vocabulary]"),
        ((2, 0), [0, 0], 0, "tokens in its vocabulary"),
        ((2, 9), [0], 0, "tokens must have shape [2]"),
        ((2, 9), [0, 0], 21, "top must be in 0..20"),
    ],
)
def test_bad_arguments_are_named(shape, tokens, top, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.logprobs(np.zeros(shape, np.float32), tokens, top)

"""Settings for the ops that sample, and a test of a distribution."""

import numpy as np

from tests.support.arrays import FLOATS, cast
from tests.support.layouts import garbage

BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))
# How far a float32 running sum may stray from the exact one.
ROUNDING = 4e-6

FILTERS = {
    "plain": {},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.7},
    "min_p": {"min_p": 0.2},
    "penalties": {"presence_penalty": 0.6, "repetition_penalty": 1.5},
    "all": {"top_k": 8, "top_p": 0.9, "min_p": 0.1, "presence_penalty": 0.6},
}


def ints(values):
    return np.array(values, np.int32)


def floats(values):
    return np.array(values, np.float32)


def random_shaping(rng, lanes, vocabulary):
    """Some of the filters and penalties, with values that are neutral, usual, or nonsense."""

    def choose(*values):
        return cast(rng.choice([*values, np.nan, np.inf, -np.inf], lanes), rng.choice(FLOATS))

    options = {
        "top_k": garbage(rng, lanes),
        "top_p": choose(1, 1, 0, -1, 7, 0.31, 0.57, 0.83, 0.97),
        "min_p": choose(0, 0, 0, 0, -1, 1, 0.003, 0.07),
        "presence_penalty": choose(0, 0.75, -1.5),
        "repetition_penalty": choose(1, 0, -2, 2, 0.5),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.7}
    return options | {"counts": garbage(rng, (lanes, vocabulary))}


def assert_distributed(outcomes, chances):
    """Pearson's test, at 4.5 standard deviations. An outcome of no chance must never occur."""
    seen = np.bincount(outcomes, minlength=chances.size)
    assert not seen[chances == 0].any()
    expected = chances[chances > 0] * len(outcomes)
    statistic = ((seen[chances > 0] - expected) ** 2 / expected).sum()
    freedom = expected.size - 1
    # Wilson and Hilferty: the cube root of a chi-square is nearly normal.
    variance = 2 / (9 * freedom)
    assert (statistic / freedom) ** (1 / 3) < 1 - variance + 4.5 * variance**0.5

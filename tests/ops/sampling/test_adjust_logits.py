import re

import numpy as np
import pytest

from metalrt import ops, reference
from metalrt._cases import map_arrays
from tests.ops.sampling.support import floats, ints
from tests.support.arrays import FLOATS, cast, get, normal
from tests.support.layouts import garbage, relaid


def adjusted(put, logits, **options):
    return get(ops.adjust_logits(put(logits), **put(options)))


def test_each_step_by_hand(put):
    """Token 0 is only in the prompt, 1 was generated twice, 2 is drafted twice, and 3 is new."""
    result = adjusted(
        put,
        np.tile(floats([4, -4, 8, 1, 1]), (1, 5, 1)),
        drafts=ints([[2, 2, -1, 3]]),
        counts=ints([[0, 2, 0, 0, 0]]),
        seen=ints([[0b1]]),
        repetition_penalty=2,
        presence_penalty=1,
        frequency_penalty=0.25,
        bias=floats([[0.5, 0, 0, 0, -np.inf]]),
        allowed=ints([[[0b10111], [-1], [-1], [-1], [0b11110]]]),
    )
    never = -np.inf
    assert result[0].tolist() == [
        [2.5, -9.5, 8, never, never],
        [2.5, -9.5, 2.75, 1, never],
        [2.5, -9.5, 2.5, 1, never],
        [2.5, -9.5, 2.5, 1, never],
        [never, -9.5, 2.5, 1, never],
    ]


def test_a_neutral_lane_keeps_its_bits(put, rng):
    logits = normal(rng, (2, 1100), "float32")
    logits[:, :6] = -0.0, 1e-42, -1e-42, np.inf, -np.inf, np.nan
    result = adjusted(
        put,
        logits,
        counts=np.full((2, 1100), 3, np.int32),
        seen=np.full((2, 35), -1, np.int32),
        repetition_penalty=[1, 1.5],
        presence_penalty=[0, 1],
        frequency_penalty=[0, 1],
        bias=np.zeros((2, 1100), np.float32),
        allowed=np.full((2, 35), -1, np.int32),
    )
    np.testing.assert_array_equal(result[0].view(np.uint32), logits[0].view(np.uint32))
    assert (result[1, 6:] < logits[1, 6:]).all()


@pytest.mark.parametrize("trial", range(12))
def test_any_arguments_in_any_layout_match_the_reference(put, rng, trial):
    lanes, rows, vocabulary = (
        rng.integers(1, 4),
        rng.integers(1, 5),
        rng.choice([1, 33, 1024, 4203]),
    )
    leading, words = ((lanes, rows) if trial % 3 else (lanes,)), -(-vocabulary // 32)

    def choose(*values):
        return cast(rng.choice([*values, np.nan, np.inf], lanes), rng.choice(FLOATS))

    bias = normal(rng, (lanes, vocabulary), rng.choice(FLOATS))
    bias[:, ::7] = -np.inf
    pool = [*rng.integers(vocabulary, size=2).repeat(4), -1, vocabulary]
    options = {
        "drafts": ints(rng.choice(pool, (lanes, rows - 1 if trial % 3 else 0))),
        "seen": rng.integers(-(2**31), 2**31, (lanes, words), np.int32),
        "repetition_penalty": choose(1, 0, -2, 2, 0.5, 1.25),
        "presence_penalty": choose(0, 0.75, -1.5),
        "frequency_penalty": choose(0, 0.5, -0.25),
        "bias": bias,
        "allowed": rng.integers(-(2**31), 2**31, (*leading, words), np.int32),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.8}
    options["counts"] = garbage(rng, (lanes, vocabulary))
    logits = normal(rng, (*leading, vocabulary), FLOATS[trial // 4])
    expected = reference.adjust_logits(logits, **options)
    out = put(relaid(rng, np.zeros(logits.shape, np.float32), written=True))
    logits, options = put(map_arrays(lambda x: relaid(rng, x), (logits, options)))
    assert ops.adjust_logits(logits, **options, out=out) is out
    np.testing.assert_allclose(get(out), expected, rtol=1e-6, atol=1e-6)


def test_in_place_with_repetition_from_the_prompt_alone(put, rng):
    logits = normal(rng, (2, 2, 1500), "float32")
    options = {"seen": np.full((2, 47), 0x55, np.int32), "repetition_penalty": 2.0}
    array = put(logits)
    ops.adjust_logits(array, **put(options), out=array)
    np.testing.assert_array_equal(get(array), reference.adjust_logits(logits, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drafts": ints([[1, 2, 3]] * 2)}, "drafts must have shape [2, 2]"),
        ({"allowed": ints([[0, 0]] * 2)}, "allowed must have shape [2, 3, 2]"),
        ({"seen": ints([[0]] * 2)}, "seen must have shape [2, 2]"),
        ({"bias": floats([0] * 40)}, "bias must have shape [2, 40]"),
        ({"frequency_penalty": 1}, "counts must be given with frequency_penalty"),
        ({"repetition_penalty": 2}, "counts or seen must be given with repetition_penalty"),
        ({"repetition_penalty": 0, "seen": ints([[0, 0]] * 2)}, "must be positive and finite"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ops.adjust_logits(np.zeros((2, 3, 40), np.float32), **options)

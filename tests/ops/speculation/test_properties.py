"""Seeded random shapes, dtypes, layouts, special values and garbage, against the references."""

from functools import partial

import numpy as np
import pytest

from metalrt import ops
from metalrt._cases import map_arrays
from tests.ops.sampling.support import ints, random_shaping
from tests.ops.speculation.support import (
    check_accept,
    check_rows,
    check_select,
    likely_draft,
    selector_inputs,
)
from tests.support.arrays import FLOATS, cast, get, normal
from tests.support.layouts import garbage, relaid

SEEDS = range(20)
SPECIALS = [np.nan, -np.inf, -np.inf, -0.0, 0.0, np.inf]
# Few mixtures of hidden and codebook types, since each is a kernel to compile.
FACTOR_DTYPES = [*((dtype,) * 3 for dtype in FLOATS), ("float32", "bfloat16", "float16")]


def spoil(rng, array, share, values=SPECIALS):
    hit = rng.random(array.shape) < share
    array[hit] = cast(rng.choice(values, array.shape), array.dtype)[hit]
    return array


def some_garbage(rng, array):
    return ints(np.where(rng.random(array.shape) < 0.2, garbage(rng, array.shape), array))


def random_sizes(rng):
    vocabulary = rng.choice([1, 2, 15, 33, 1023, 1024, 1025, 2048, 4500])
    return int(rng.integers(1, 6)), int(rng.integers(2, 10)), int(vocabulary)


def random_logits(rng, logits):
    spoil(rng, logits, rng.choice([0, 0.3, 0.95]), SPECIALS[:-1])
    return spoil(rng, logits, 0.03 / logits.shape[-1], [np.inf])


def random_sampling(rng, lanes, draws):
    if rng.random() < 0.25:
        return {}
    temperature = cast(rng.choice([0, 0.5, 1, 2, -1, np.nan], lanes), rng.choice(FLOATS))
    uniforms = cast(rng.random((lanes, draws)), rng.choice(FLOATS))
    return {"temperature": temperature, "uniforms": spoil(rng, uniforms, 0.1, [np.nan, -1, 0, 2])}


def in_odd_layouts(check, put, rng, *args, **options):
    args, options = map_arrays(partial(relaid, rng), (args, options))
    check(put, *args, lay=partial(relaid, rng, written=True), **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_dflash2_select(put, seed):
    rng = np.random.default_rng(seed)
    lanes, rows, vocabulary = random_sizes(rng)
    dtypes = (rng.choice(FLOATS), *FACTOR_DTYPES[seed % 4])
    rank = int(rng.choice([1, 7, 8, 64, 133, 256]))
    logits, *factors, anchors = selector_inputs(rng, lanes, rows, vocabulary, rank, dtypes)
    for factor in factors:
        spoil(rng, factor, 0.03 / rank)
    args = (random_logits(rng, logits), *factors, some_garbage(rng, anchors))
    options = random_sampling(rng, lanes, rows - 1) | {"candidates": int(rng.integers(1, 33))}
    in_odd_layouts(check_select, put, rng, *args, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_verify_rows(put, seed):
    rng = np.random.default_rng(seed)
    lanes, drafts = int(rng.integers(1, 70)), int(rng.integers(1, 16))
    confidence = spoil(rng, cast(rng.random((lanes, drafts)) ** 0.4, rng.choice(FLOATS)), 0.05)
    steps = rng.uniform(0.02, 0.3, lanes * (drafts + 1) + 1) / lanes
    options = {
        "slope": rng.uniform(0.3, 1.2),
        "intercept": normal(rng, drafts, rng.choice(FLOATS)) if seed % 3 else None,
        "maximum": garbage(rng, lanes) if seed % 4 else None,
        "every_row": seed % 7 == 6,
        "lookahead": bool(seed % 2),
    }
    cost = cast(1 + steps.cumsum(), "float32")
    in_odd_layouts(check_rows, put, rng, confidence, cost, **options)


@pytest.mark.parametrize("lookahead", [False, True])
def test_verify_rows_stays_within_its_maximum_on_garbage(put, rng, lookahead):
    for _ in range(5):
        confidence, cost, intercept = (
            garbage(rng, shape).view(np.float32) for shape in ((9, 7), 73, 7)
        )
        maximum = garbage(rng, 9)
        options = put({"intercept": intercept, "maximum": maximum, "lookahead": lookahead})
        rows = get(ops.verify_rows(put(confidence), put(cost), **options))
        assert ((rows >= 1) & (rows <= np.clip(maximum, 1, 8))).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_accept(put, seed):
    rng = np.random.default_rng(seed)
    lanes, rows, vocabulary = random_sizes(rng)
    logits = random_logits(rng, normal(rng, (lanes, rows, vocabulary), rng.choice(FLOATS), 4.0))
    draft = likely_draft(rng, logits, int(rng.integers(1, 33)))
    probabilities = spoil(rng, cast(draft.probabilities, rng.choice(FLOATS)), 0.03)
    tokens = some_garbage(rng, draft.tokens) if seed % 2 else draft.tokens
    draft = ops.Draft(tokens, some_garbage(rng, draft.candidates), probabilities, None)
    options = random_sampling(rng, lanes, rows) | {
        "rows": None if seed % 3 else garbage(rng, lanes)
    }
    if seed >= 8:
        options |= random_shaping(rng, lanes, vocabulary)
    in_odd_layouts(check_accept, put, rng, logits, draft, **options)

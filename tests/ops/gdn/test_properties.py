"""Seeded random shapes, dtypes, layouts and batches for the stateful Gated DeltaNet ops."""

import numpy as np
import pytest

from metalrt import Batch
from metalrt._cases import map_arrays
from metalrt.ops._gdn.inputs import Heads, transposed
from tests.ops.gdn.support import OPS, Problem
from tests.support.arrays import FLOATS, assert_same_bits, get
from tests.support.layouts import garbage, relaid

pytestmark = pytest.mark.parametrize("op", OPS)


def random_problem(op, rng, shape, slots):
    key_heads, width = int(rng.integers(1, 3)), int(rng.integers(1, 6))
    sizes = (int(rng.choice([2, 5, 8, 32, 36])) for _ in range(2))
    heads = Heads(key_heads, key_heads * int(rng.integers(1, 3)), *sizes)
    conv = {"width": width, "history": width - 1 + int(rng.integers(3))}
    return Problem.random(op, rng, shape, str(rng.choice(FLOATS)), heads, slots, **conv)


def scattered_state(rng, state):
    """A view with gaps and reversed axes, which keeps a unit stride in one of the last two."""
    flip = rng.random() < 0.5
    source = state.swapaxes(-1, -2) if flip else state
    steps = [*rng.choice([1, 2, -1], state.ndim - 1), 1]
    shift = rng.integers(3)
    shape = [length * abs(step) for length, step in zip(source.shape, steps, strict=True)]
    base = np.zeros((*shape[:-1], shape[-1] + shift), state.dtype)[..., shift:]
    view = base[tuple(slice(None, None, step) for step in steps)]
    view[...] = source
    return view.swapaxes(-1, -2) if flip else view


@pytest.mark.parametrize("seed", range(10))
def test_any_layout_gives_the_result_of_a_plain_one(put, op, seed):
    rng = np.random.default_rng(seed)
    rows, tokens = int(rng.integers(1, 4)), int(rng.choice([1, 2, 7, 16, 17, 66]))
    problem = random_problem(op, rng, (rows, tokens), rows + 1)
    fields = {"slots": rng.permutation(rows + 1)[:rows], "keep": rng.integers(0, tokens + 1, rows)}
    batch = Batch(**{name: values.astype(np.int32) for name, values in fields.items()})

    inputs = (problem.tokens, problem.weights, batch)
    odd_tokens, odd_weights, batch = map_arrays(lambda x: relaid(rng, x), inputs)
    odd = Problem(
        op, odd_tokens, odd_weights, tuple(scattered_state(rng, s) for s in problem.states)
    )
    out = put(relaid(rng, np.full_like(problem.main, np.nan), written=True))
    result, states = odd.check(put, out=out, batch=batch)

    if tokens <= 16:
        plain = map_arrays(np.ascontiguousarray, odd)
        if op != "causal_conv1d" and odd.states[-1].strides[-1] != 4:
            plain = plain.replace(states=tuple(map(transposed, plain.states)))
        plain_result, plain_states = plain.run(put, batch=batch)
        assert_same_bits(result, plain_result)
        assert_same_bits(states[-1], plain_states[-1])


@pytest.mark.parametrize("seed", range(8))
def test_garbage_in_every_index_buffer_stays_in_bounds(put, op, seed):
    rng = np.random.default_rng(seed)
    count, tokens, pool = int(rng.integers(1, 6)), int(rng.choice([3, 16, 70])), 5

    def mostly_sane(size, high):
        sane = rng.integers(0, high + 1, size)
        return np.where(rng.random(size) < 0.4, garbage(rng, (size,)), sane).astype(np.int32)

    packed = seed % 2
    slots = mostly_sane(count, pool)
    distinct = seed % 4 < 2
    if distinct:
        slots = np.where((slots >= 0) & (slots < pool), rng.permutation(pool)[:count], slots)
    batch = Batch(
        offsets=mostly_sane(count + 1, tokens) if packed else None,
        lengths=mostly_sane(count, tokens),
        slots=slots.astype(np.int32),
        fresh=mostly_sane(count, 0),
        keep=mostly_sane(count, tokens),
    )
    problem = random_problem(op, rng, (1 if packed else count, tokens), pool)
    if distinct:
        problem.check(put, batch=batch)
        return
    # Sequences that share a slot race for it, so only the other slots are defined.
    _, states = problem.run(put, batch=batch)
    spare = np.setdiff1d(np.arange(pool), slots)
    for state, before in zip(states, problem.states, strict=True):
        assert_same_bits(get(state)[spare], before[spare])


@pytest.mark.parametrize("tokens", [4, 70])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_sequence(put, rng, op, tokens, value):
    problem = Problem.random(op, rng, (1, 3 * tokens), slots=3)
    batch = Batch(offsets=range(0, 4 * tokens, tokens))
    clean, clean_states = get(problem.run(put, batch=batch))
    for x in problem.tokens:
        x[0, tokens : 2 * tokens] = value
    result, states = get(problem.run(put, batch=batch))
    others = np.r_[:tokens, 2 * tokens : 3 * tokens]
    assert_same_bits(result[:, others], clean[:, others])
    for state, clean_state in zip(states, clean_states, strict=True):
        assert_same_bits(state[::2], clean_state[::2])

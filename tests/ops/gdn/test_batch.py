"""What each field of a Batch means, for the three ops that take one."""

import numpy as np
import pytest

from metalrt import Batch, ops
from metalrt.ops._gdn.inputs import transposed
from tests.ops.gdn.support import OPS, Problem
from tests.support.arrays import assert_close, assert_same_bits, get

pytestmark = pytest.mark.parametrize("op", OPS)


def arrays(max_tokens=None, **fields):
    fields = {name: np.array(values, np.int32) for name, values in fields.items()}
    return Batch(max_tokens=max_tokens, **fields)


@pytest.mark.parametrize("make", [Batch, arrays])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_prefill_steps_windows_and_padding_in_one_call(put, rng, op, make, dtype):
    problem = Problem.random(op, rng, (1, 110), dtype, slots=8)
    for x in problem.tokens:
        x[0, :2] = x[0, 72:77] = x[0, 100:] = np.nan
    for state in problem.states:
        state[[2, 5]] = np.nan
    fields = {
        "offsets": [2, 3, 3, 74, 77, 85, 103],
        "lengths": [1, 0, 69, 3, 8, 15],
        "slots": [6, 5, 0, -1, 2, 3],
        "fresh": [0, 7, 0, 1, -1, 0],
        "keep": [1, 0, 66, 0, 3, 0],
    }
    problem.check(put, batch=make(**fields))
    problem.check(put, batch=make(**fields), outputs=False)


@pytest.mark.parametrize("tokens", [4, 70])
def test_rows_with_lengths_and_slots(put, rng, op, tokens):
    batch = Batch(lengths=[tokens, 0, 1, tokens - 1], slots=[4, 1, -1, 0])
    Problem.random(op, rng, (4, tokens), slots=5).check(put, batch=batch)


@pytest.mark.parametrize("tokens", [3, 70])
def test_tokens_that_are_not_kept_leave_no_trace_in_the_states(put, rng, op, tokens):
    problem = Problem.random(op, rng, (2, tokens))
    for x in problem.tokens:
        x[:, -1] = np.nan
    problem.check(put, batch=Batch(keep=[tokens - 1, 0]), outputs=False)


@pytest.mark.parametrize("tokens", [0, 2, 70])
def test_fresh_zeroes_a_slot_even_if_nothing_is_kept(put, rng, op, tokens):
    problem = Problem.random(op, rng, (2, tokens))
    problem.states[-1][0] = np.nan
    _, states = problem.check(put, batch=Batch(fresh=[True, False], keep=[0, 0]))
    assert not any(get(state)[0].any() for state in states)


def test_values_in_arrays_are_clamped(put, rng, op):
    problem = Problem.random(op, rng, (1, 12), slots=4)
    wild = arrays(
        offsets=[-5, 3, 1, 7, 9, 99], lengths=[9, 2, -3, 2, 3], slots=[0, 1, 2, 4, 3], keep=[-1] * 5
    )
    tame = Batch(
        offsets=[0, 3, 3, 7, 9, 12], lengths=[3, 0, 0, 2, 3], slots=[0, 1, 2, -1, 3], keep=[0] * 5
    )
    assert_same_bits(problem.check(put, batch=wild)[0], problem.run(put, batch=tame)[0])


def test_max_tokens_cuts_sequences_that_are_read_from_arrays(put, rng, op):
    batch = arrays(offsets=[0, 30, 32], max_tokens=4)
    result, _ = Problem.random(op, rng, (1, 32), slots=2).check(put, batch=batch)
    assert get(result)[0, 3].any() and not get(result)[0, 4:30].any()


def test_many_sequences(put, rng, op):
    offsets = np.cumsum([0, *rng.integers(0, 2, 70)])
    batch = arrays(offsets=offsets, slots=rng.permutation(70), max_tokens=1)
    Problem.random(op, rng, (1, offsets[-1]), slots=70).check(put, batch=batch)


@pytest.mark.parametrize(
    ("shape", "fields"),
    [((0, 3), {}), ((2, 0), {}), ((1, 5), {"offsets": [2]}), ((1, 0), {"offsets": [0, 0]})],
)
def test_no_tokens_or_no_sequences(put, rng, op, shape, fields):
    Problem.random(op, rng, shape, slots=2).check(put, batch=Batch(**fields))


def test_an_empty_pool_makes_every_slot_padding(put, rng, op):
    Problem.random(op, rng, (2, 20), slots=0).check(put, batch=arrays(slots=[0, 1]))


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("layout", [np.asarray, transposed])
def test_state_out_leaves_the_state_as_it_was(put, rng, op, tokens, layout):
    problem = Problem.random(op, rng, (3, tokens), slots=4)
    batch = Batch(slots=[2, -1, 0], keep=[2, 1, 0])
    in_place, advanced = problem.run(put, batch=batch)

    states = put(problem.states)
    targets = put(tuple(layout(np.full_like(state, 7)) for state in problem.states))
    options = dict(zip(problem.state_out_names, targets, strict=True))
    result = getattr(ops, op)(
        *put(problem.tokens + problem.weights), *states, batch=batch, **options
    )
    assert_same_bits(result, in_place)
    for state, before, target, after in zip(states, problem.states, targets, advanced, strict=True):
        assert_same_bits(state, before)
        assert_same_bits(get(target)[[0, 2]], get(after)[[0, 2]])
        assert (get(target)[[1, 3]] == 7).all()


def test_state_out_may_be_the_state_itself(put, rng, op):
    problem = Problem.random(op, rng, (2, 3))
    states = put(problem.states)
    options = dict(zip(problem.state_out_names, states, strict=True))
    getattr(ops, op)(*put(problem.tokens + problem.weights), *states, **options)
    for state, want in zip(states, problem.expected()[1], strict=True):
        assert_close(state, want, 1e-5)


def test_one_batch_object_follows_what_its_arrays_hold(put, rng, op):
    problem = Problem.random(op, rng, (2, 3))
    args = put(problem.args)
    keep = put(np.zeros(2, np.int32))
    batch = Batch(keep=keep)
    getattr(ops, op)(*args, batch=batch)
    keep.copy_from(np.array([1, 3], np.int32))
    assert getattr(ops, op)(*args, batch=batch, outputs=False) is None
    assert_close(args[-1], problem.expected(batch=Batch(keep=[1, 3]))[1][-1], 1e-5)


@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_two_branches_that_keep_nothing_share_a_slot(put, rng, op, tokens):
    problem = Problem.random(op, rng, (3, tokens), slots=2)
    problem.check(put, batch=Batch(slots=[0, 1, 0], keep=[0, 1, 0], fresh=[0, 1, 0]))

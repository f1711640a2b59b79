"""The batch rules again, in the head sizes and layouts that have kernels of their own."""

import numpy as np
import pytest

from metalrt import Batch, ops
from metalrt._doctor.gdn_inputs import Heads, transposed
from tests.support.arrays import assert_same_bits, get
from tests.support.gdn import Problem
from tests.support.layouts import garbage

HEADS = Heads(2, 6, 64, 96)
pytestmark = [
    pytest.mark.parametrize("op", ["gated_delta_rule", "gdn_layer"]),
    pytest.mark.parametrize("layout", [np.asarray, transposed], ids=["KV", "VK"]),
]


def problem_of(op, rng, layout, shape, slots, heads=HEADS, **conv):
    problem = Problem.random(op, rng, shape, "bfloat16", heads, slots, **conv)
    return problem.replace(states=tuple(map(layout, problem.states)))


@pytest.mark.parametrize("head_map", ["grouped", "tiled"])
@pytest.mark.parametrize("history", [3, 4])
def test_rows_with_every_field(put, rng, op, layout, head_map, history):
    problem = problem_of(op, rng, layout, (6, 1), 7, history=history)
    for state in problem.states:
        state[[0, 1, 6]] = np.nan
    batch = Batch(
        slots=[5, -1, 0, 1, 2, 6],
        lengths=[1, 1, 1, 0, 1, 1],
        fresh=[0, 0, 1, 1, 0, 1],
        keep=[1, 1, 1, 0, 0, 0],
    )
    problem.check(put, batch=batch, head_map=head_map)
    problem.check(put, batch=batch, head_map=head_map, outputs=False)


@pytest.mark.parametrize("longest", [1, 11])
def test_packed_sequences_with_gaps_and_garbage(put, rng, op, layout, longest):
    problem = problem_of(op, rng, layout, (1, 30), 4)
    slots = np.array([3, 0, 9, 1], np.int32)
    for offsets, keep in (([2, 3, 15, 16, 18], [1, 9, 1, 0]), (garbage(rng, 5), garbage(rng, 4))):
        offsets, keep = np.array(offsets, np.int32), np.array(keep, np.int32)
        problem.check(put, batch=Batch(offsets=offsets, slots=slots, keep=keep, max_tokens=longest))


@pytest.mark.parametrize("target_layout", [np.asarray, transposed], ids=["to KV", "to VK"])
def test_state_out(put, rng, op, layout, target_layout):
    problem = problem_of(op, rng, layout, (2, 1), 2)
    batch = Batch(keep=[1, 0])
    in_place, advanced = problem.run(put, batch=batch)
    args = put(problem.args)
    targets = put(tuple(target_layout(np.full_like(state, np.nan)) for state in problem.states))
    options = dict(zip(problem.state_out_names, targets, strict=True))
    assert_same_bits(getattr(ops, op)(*args, batch=batch, **options), in_place)
    for target, after in zip(targets, advanced, strict=True):
        assert_same_bits(target, after)
    assert_same_bits(args[-1], problem.states[-1])


def test_a_step_has_the_same_bits_in_a_large_batch_of_windows(put, rng, op, layout):
    problem = problem_of(op, rng, layout, (90, 4), 90, Heads(2, 6, 64, 64))
    together, states = get(problem.run(put, batch=Batch(keep=[1] * 90)))
    alone = problem.window(0, 1, slice(89, 90))
    step, stepped = alone.replace(states=tuple(s[89:] for s in problem.states)).run(put)
    assert_same_bits(together[89:, :1], step)
    for state, after in zip(states, stepped, strict=True):
        assert_same_bits(state[89:], after)
    outputs, advanced = get(problem.window(0, 1).run(put))
    assert_same_bits(outputs, together[:, :1])
    assert_same_bits(advanced[-1], states[-1])

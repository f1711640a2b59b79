"""The batch rules again, for the kernels that take one token of each sequence."""

import numpy as np
import pytest

from metalrt import Batch, ops
from metalrt.ops._gdn.inputs import Heads, transposed
from tests.ops.gdn.support import Problem
from tests.support.arrays import assert_same_bits, cast, get
from tests.support.layouts import garbage

pytestmark = [
    pytest.mark.parametrize("op", ["gated_delta_rule", "gdn_layer"]),
    pytest.mark.parametrize("layout", [np.asarray, transposed], ids=["KV", "VK"]),
]


@pytest.fixture(params=[Heads(2, 6, 64, 96), Heads(2, 6, 37, 45)], ids=["usual", "odd"])
def heads(request):
    return request.param


def problem_of(op, rng, layout, shape, slots, heads, **conv):
    problem = Problem.random(op, rng, shape, "bfloat16", heads, slots, **conv)
    return problem.replace(states=tuple(map(layout, problem.states)))


@pytest.mark.parametrize("head_map", ["grouped", "tiled"])
@pytest.mark.parametrize("history", [3, 4])
def test_rows_with_every_field(put, rng, op, layout, heads, head_map, history):
    problem = problem_of(op, rng, layout, (6, 1), 7, heads, history=history)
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
def test_packed_sequences_with_gaps_and_garbage(put, rng, op, layout, heads, longest):
    problem = problem_of(op, rng, layout, (1, 30), 4, heads)
    slots = np.array([3, 0, 9, 1], np.int32)
    for offsets, keep in (([2, 3, 15, 16, 18], [1, 9, 1, 0]), (garbage(rng, 5), garbage(rng, 4))):
        offsets, keep = np.array(offsets, np.int32), np.array(keep, np.int32)
        problem.check(put, batch=Batch(offsets=offsets, slots=slots, keep=keep, max_tokens=longest))


@pytest.mark.parametrize("target_layout", [np.asarray, transposed], ids=["to KV", "to VK"])
def test_state_out(put, rng, op, layout, heads, target_layout):
    problem = problem_of(op, rng, layout, (2, 1), 2, heads)
    batch = Batch(keep=[1, 0])
    in_place, advanced = problem.run(put, batch=batch)
    args = put(problem.args)
    targets = put(tuple(target_layout(np.full_like(state, np.nan)) for state in problem.states))
    options = dict(zip(problem.state_out_names, targets, strict=True))
    assert_same_bits(getattr(ops, op)(*args, batch=batch, **options), in_place)
    for target, after in zip(targets, advanced, strict=True):
        assert_same_bits(target, after)
    assert_same_bits(args[-1], problem.states[-1])


@pytest.mark.parametrize("width", [1, 3, 4, 5])
@pytest.mark.parametrize("shift", [0, 1, 2])
def test_mixed_dtypes_and_states_at_any_address(put, rng, op, layout, heads, width, shift):
    def shifted(state):
        state = cast(state, "float32")
        flat = np.zeros(state.size + shift, np.float32)[shift:]
        view = np.ndarray(state.shape, state.dtype, flat, strides=state.strides)
        view[...] = state
        return view

    problem = problem_of(op, rng, layout, (2, 1), 2, heads, width=width)
    dtypes = ("float16", "float32", "bfloat16", "float32", "float16")
    tokens = tuple(map(cast, problem.tokens, dtypes))
    problem.replace(tokens=tokens, states=tuple(map(shifted, problem.states))).check(put)


@pytest.mark.parametrize("heads", [Heads(2, 6, 64, 64), Heads(2, 6, 36, 50), Heads(2, 6, 37, 45)])
def test_a_step_has_the_same_bits_in_a_large_batch_of_windows(put, rng, op, layout, heads):
    problem = problem_of(op, rng, layout, (90, 4), 90, heads)
    together, states = get(problem.run(put, batch=Batch(keep=[1] * 90)))
    alone = problem.window(0, 1, slice(89, 90))
    step, stepped = alone.replace(states=tuple(s[89:] for s in problem.states)).run(put)
    assert_same_bits(together[89:, :1], step)
    for state, after in zip(states, stepped, strict=True):
        assert_same_bits(state[89:], after)
    outputs, advanced = get(problem.window(0, 1).run(put))
    assert_same_bits(outputs, together[:, :1])
    assert_same_bits(advanced[-1], states[-1])

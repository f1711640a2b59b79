"""However tokens are cut into calls, each sequence gets what it would get alone."""

import numpy as np
import pytest

from metalrt import Batch
from metalrt.ops._gdn.inputs import transposed
from tests.ops.gdn.support import OPS, SMALL, USUAL, Problem
from tests.support.arrays import assert_close, assert_same_bits, get

pytestmark = pytest.mark.parametrize("op", OPS)


def single_steps(put, problem, count):
    """The outputs of the first tokens, and the states after 0, 1, ... `count` of them."""
    states = put(problem.states)
    outputs, history = [], [get(states)]
    for t in range(count):
        outputs.append(get(problem.window(t, t + 1).run(put, states)[0]))
        history.append(get(states))
    return np.concatenate(outputs, axis=1), history


@pytest.mark.parametrize("layout", [np.asarray, transposed], ids=["KV", "VK"])
@pytest.mark.parametrize(
    ("heads", "dtype", "window"), [(SMALL, "float32", 16), (USUAL, "bfloat16", 5)]
)
def test_verify_and_commit_have_the_bits_of_single_steps(
    put, rng, op, layout, heads, dtype, window
):
    problem = Problem.random(op, rng, (1, window), dtype, heads)
    problem = problem.replace(states=tuple(map(layout, problem.states)))
    outputs, history = single_steps(put, problem, window)

    for keep in (1, window // 2, window):
        verified, states = problem.run(put, batch=Batch(keep=[0]))
        assert_same_bits(verified, outputs)
        for state, before in zip(states, history[0], strict=True):
            assert_same_bits(state, before)
        problem.run(put, states, batch=Batch(keep=[keep]), outputs=False)
        at_once, states_at_once = problem.run(put, batch=Batch(keep=[keep]))
        assert_same_bits(at_once, outputs)
        for committed, direct, stepped in zip(states, states_at_once, history[keep], strict=True):
            assert_same_bits(committed, stepped)
            assert_same_bits(direct, stepped)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_window_has_the_same_bits_beside_a_prefill(put, rng, op, dtype):
    problem = Problem.random(op, rng, (1, 90), dtype, slots=3)
    batch = Batch(offsets=[0, 71, 87, 90], slots=[1, 2, 0])
    together, states = problem.run(put, batch=batch)
    alone = problem.window(71, 87).replace(states=tuple(s[2:] for s in problem.states))
    outputs, history = single_steps(put, alone, 16)
    assert_same_bits(get(together)[:, 71:87], outputs)
    for state, stepped in zip(states, history[-1], strict=True):
        assert_same_bits(get(state)[2:], stepped)


def random_batch(rng, pool):
    """Some of the slots and some padding, in any order, with gaps between their tokens."""
    count = rng.integers(1, pool + 1)
    slots = np.where(rng.random(count) < 0.15, -1, rng.permutation(pool)[:count])
    lengths = rng.choice([0, 1, 1, 2, 5, 8, 16, 17, 40, 70], count)
    spans = lengths + rng.choice([0, 0, 2], count)
    return {
        "offsets": np.cumsum([rng.integers(2), *spans]),
        "lengths": lengths,
        "slots": slots,
        "fresh": rng.random(count) < 0.25,
        "keep": np.where(rng.random(count) < 0.5, lengths, rng.integers(0, lengths + 1)),
    }


@pytest.mark.parametrize("seed", range(3))
def test_random_schedules_match_each_sequence_alone(put, op, seed):
    rng = np.random.default_rng(seed)
    pool = 4
    model = Problem.random(op, rng, (1, 0), slots=pool)
    states = put(model.states)
    # For each slot: the states that its sequence started from, and every token that it has kept.
    alone = [model.replace(states=tuple(s[i : i + 1] for s in model.states)) for i in range(pool)]

    def extended(sequence, more):
        pairs = zip(sequence.tokens, more.tokens, strict=True)
        return sequence.replace(tokens=tuple(np.concatenate(pair, axis=1) for pair in pairs))

    for _ in range(5):
        fields = random_batch(rng, pool)
        form = (lambda x: x.tolist()) if rng.random() < 0.5 else (lambda x: x.astype(np.int32))
        batch = Batch(**{name: form(values) for name, values in fields.items()})
        tokens = Problem.random(op, rng, (1, fields["offsets"][-1] + rng.integers(2))).tokens
        step = model.replace(tokens=tokens)
        before = get(states)
        result = get(step.run(put, states, batch=batch)[0])

        for start, length, slot, fresh, keep in zip(*fields.values(), strict=False):
            if slot < 0:
                continue
            if fresh:
                alone[slot] = model.replace(states=tuple(0 * s[:1] for s in model.states))
            want, _ = extended(alone[slot], step.window(start, start + length)).expected()
            assert_close(result[:, start : start + length], want[:, want.shape[1] - length :], 1e-5)
            result[:, start : start + length] = 0
            alone[slot] = extended(alone[slot], step.window(start, start + keep))
        assert not result.any()
        for slot in range(pool):
            for state, old, want in zip(
                get(states), before, alone[slot].expected()[1], strict=True
            ):
                assert_close(state[slot], want[0], 1e-5)
                if slot not in fields["slots"]:
                    assert_same_bits(state[slot], old[slot])

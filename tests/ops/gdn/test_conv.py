import numpy as np
import pytest

from metalrt import Batch, ops
from metalrt.ops._gdn.inputs import conv_inputs, transposed
from tests.ops.gdn.support import Problem
from tests.support.arrays import FLOATS, assert_same_bits, get, normal


def conv(*args):
    return Problem.of("causal_conv1d", args)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 520), (3, 2, 37), (2, 16, 64), (2, 131, 72), (1, 70, 3), (3, 1, 131), (2, 43, 301)],
)
def test_matches_the_reference(put, rng, dtype, shape):
    problem = conv(*conv_inputs(rng, shape, dtype))
    problem.check(put)
    problem.check(put, bias=normal(rng, shape[2], dtype), activation=None)


@pytest.mark.parametrize("tokens", [1, 2, 45])
@pytest.mark.parametrize(
    ("width", "history"), [(1, 0), (1, 2), (2, 1), (3, 3), (4, 3), (4, 9), (5, 4), (11, 50)]
)
def test_any_width_and_history(put, rng, tokens, width, history):
    x, weight, state = conv_inputs(rng, (2, tokens, 24), width=width, history=history)
    conv(x, weight, state).check(put)
    conv(transposed(x), weight, state).check(put, batch=Batch(lengths=[tokens, tokens // 2]))


@pytest.mark.parametrize("tokens", [1, 3, 77])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_layouts_give_the_same_bits(put, rng, tokens, dtype):
    x, weight, state = conv_inputs(rng, (2, tokens, 48), dtype, history=3)
    y, (after,) = conv(x, weight, state).check(put)
    for problem, out in (
        (conv(transposed(x), weight, state), None),
        (conv(transposed(x), weight, transposed(state)), put(transposed(np.ones_like(x)))),
        (conv(x, transposed(weight), transposed(state)), put(transposed(np.ones_like(x)))),
    ):
        other, (other_state,) = problem.run(put, out=out)
        assert_same_bits(other, y)
        assert_same_bits(other_state, after)


@pytest.mark.parametrize("tokens", [1, 40])
def test_float32_state_and_weights_with_16_bit_inputs(put, rng, tokens):
    x, weight, state = conv_inputs(rng, (2, tokens, 32))
    conv(x.astype(np.float16), weight, state).check(put)


def test_prefill_shorter_than_the_width_continues_from_the_state(put):
    weight, state = put((np.ones((1, 4), np.float32), np.zeros((1, 1, 4), np.float32)))
    for inputs, expected in (([1, 2, 3, 4], [1, 3, 6, 10]), ([5, 6], [14, 18])):
        x = put(np.array(inputs, np.float32).reshape(1, -1, 1))
        assert (
            get(ops.causal_conv1d(x, weight, state, activation=None)).ravel().tolist() == expected
        )
    assert get(state).ravel().tolist() == [3, 4, 5, 6]


@pytest.mark.parametrize("tokens", [2, 50])
def test_no_state_is_zero_history(put, rng, tokens):
    x, weight, state = conv_inputs(rng, (3, tokens, 16))
    y, (after,) = conv(x, weight, np.zeros_like(state)).run(put)
    assert_same_bits(conv(x, weight, None).check(put)[0], y)
    conv(x, weight, None).check(put, batch=Batch(slots=[7, -1, 0], lengths=[1, 2, 2]))

    saved = put.poisoned(state.shape)
    assert_same_bits(ops.causal_conv1d(put(x), put(weight), state_out=saved), y)
    assert_same_bits(saved, after)


@pytest.mark.parametrize("width", [2, 4, 6])
def test_a_value_that_is_not_finite_reaches_only_its_window(put, rng, width):
    x, weight, state = conv_inputs(rng, (1, 40, 8), width=width, history=7)
    x[0, 20, 3] = state[0, 5, : 8 - width] = np.nan
    y, _ = conv(x, weight, state).check(put)
    assert np.isnan(get(y)).sum() == width


def test_silu_holds_at_both_ends(put):
    x = np.array([-1e30, -200, -20, 0, 20, 200, 1e30, 1], np.float32).reshape(1, 1, -1)
    y = get(ops.causal_conv1d(put(x), put(np.ones((8, 1), np.float32))))
    expected = [0, 0, -4.1223072e-8, 0, 20, 200, 1e30, 0.73105858]
    np.testing.assert_allclose(y.ravel(), expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("layout", [np.asarray, transposed])
def test_enough_tokens_for_the_longest_runs(put, rng, layout):
    x, weight, state = conv_inputs(rng, (1, 35000, 4), "bfloat16", slots=3)
    conv(layout(x), weight, state).check(put, batch=Batch(offsets=[5, 6, 34001, 34990]))


@pytest.mark.parametrize("layout", [np.asarray, transposed])
@pytest.mark.parametrize("history", [3, 4])
def test_a_decode_step_with_every_batch_field(put, rng, layout, history):
    x, weight, state = conv_inputs(rng, (1, 9, 136), "bfloat16", history=history, slots=6)
    state[[0, 1]] = np.nan
    batch = Batch(
        offsets=[1, 2, 3, 5, 5, 6, 7],
        lengths=[1, 1, 1, 0, 1, 1],
        slots=[5, -1, 0, 1, 2, 4],
        fresh=[0, 0, 1, 1, 0, 0],
        keep=[1, 1, 1, 0, 0, 1],
    )
    problem = conv(x, weight, layout(state))
    problem.check(put, batch=batch, bias=normal(rng, 136))
    problem.check(put, batch=batch, outputs=False)

    x, target = x.reshape(9, 1, -1)[:6], put(layout(np.ones_like(state)))
    ops.causal_conv1d(*put((x, weight, layout(state))), state_out=target)
    assert_same_bits(target, conv(x, weight, state).expected()[1][0])

import dataclasses

import numpy as np
import pytest

from metalrt import Batch, Buffer, ops
from metalrt.ops._gdn.inputs import Heads, transposed
from tests.ops.gdn.support import SMALL, USUAL, Problem
from tests.support.arrays import FLOATS, Guarded, assert_close, assert_same_bits, cast, get


def layer(rng, shape, dtype="float32", heads=SMALL, **conv):
    return Problem.random("gdn_layer", rng, shape, dtype, heads, **conv)


def with_transposed_states(problem):
    return problem.replace(states=tuple(map(transposed, problem.states)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 8, 70])
def test_the_usual_shape(put, rng, dtype, tokens):
    layer(rng, (1, tokens), dtype, USUAL).check(put)
    with_transposed_states(layer(rng, (1, tokens), dtype, USUAL, history=3)).check(put)


@pytest.mark.parametrize("tokens", [3, 67])
@pytest.mark.parametrize(
    "heads", [Heads(1, 1, 1, 1), Heads(1, 3, 64, 96), Heads(1, 1, 37, 301), Heads(1, 1, 256, 32)]
)
def test_any_head_sizes(put, rng, tokens, heads):
    problem = layer(rng, (1, tokens), heads=heads)
    problem.check(put)
    with_transposed_states(problem).check(put)


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize(("width", "history"), [(1, 0), (2, 5), (7, 6)])
def test_any_width_and_history(put, rng, tokens, width, history):
    layer(rng, (2, tokens), width=width, history=history).check(put)


@pytest.mark.parametrize("tokens", [2, 70])
def test_tiled_heads_eps_and_mixed_dtypes(put, rng, tokens):
    problem = layer(rng, (2, tokens))
    dtypes = ("float16", "float32", "bfloat16", "float32")
    weights = dataclasses.replace(problem.weights[0], eps=0.01)
    problem = problem.replace(tokens=tuple(map(cast, problem.tokens, dtypes)), weights=(weights,))
    problem.check(put, head_map="tiled")


@pytest.mark.parametrize("tokens", [1, 8, 70])
def test_a_sigmoid_gate(put, rng, tokens):
    problem = layer(rng, (1, tokens), heads=USUAL)
    problem.replace(weights=(dataclasses.replace(problem.weights[0], gate="sigmoid"),)).check(put)


def test_equals_the_separate_ops(put, rng):
    problem = layer(rng, (2, 6))
    y, (_, fused_state) = problem.run(put)

    qkv, z, a, b, weights, conv_state, state = put(problem.args)
    mixed = get(ops.causal_conv1d(qkv, weights.conv, conv_state))
    keys = SMALL.key_heads * SMALL.key_dim
    q, k, v = np.split(mixed, [keys, 2 * keys], axis=2)
    q, k, v = put((q.reshape(2, 6, 2, -1), k.reshape(2, 6, 2, -1), v.reshape(z.shape)))
    gates = ops.gdn_gating(a, b, weights.a_log, weights.dt_bias)
    o = get(ops.gated_delta_rule(q, k, v, *gates, state, qk_l2norm=True))
    gain = get(weights.norm) * get(z) / (1 + np.exp(-get(z)))
    assert_close(y, gain * o / np.sqrt((o * o).mean(-1, keepdims=True) + 1e-6), 1e-5)
    assert_close(fused_state, get(state), 1e-5)


def test_intermediates_are_not_rounded_to_the_input_type(put, rng):
    problem = layer(rng, (1, 4), "bfloat16")
    _, (_, state) = problem.run(put)
    assert_close(state, problem.expected()[1][1], 1e-5)


def test_ignored_tokens_are_zero_even_without_eps(put, rng):
    problem = layer(rng, (2, 3))
    weights = dataclasses.replace(problem.weights[0], eps=0.0)
    problem.tokens[1][1, 1:] = np.inf
    problem.replace(weights=(weights,)).check(put, batch=Batch(lengths=[3, 1]))


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_window_takes_at_most_two_dispatches(dev, put, rng, tokens):
    args = put(layer(rng, (3, tokens), "bfloat16").args)
    batch = Batch(keep=put(np.array([1, 0, 1], np.int32)))
    before = dev.counters.dispatches
    ops.gdn_layer(*args, batch=batch)
    assert 1 <= dev.counters.dispatches - before <= 2


def test_enough_tokens_for_the_longest_runs(put, rng):
    problem = layer(rng, (1, 1100), "bfloat16", Heads(1, 1, 128, 32), slots=3)
    problem.check(put, batch=Batch(offsets=[3, 4, 1071, 1090], lengths=[1, 1060, 11]))


@pytest.mark.parametrize(("tokens", "method"), [(1, "auto"), (5, "auto"), (40, "chunked")])
def test_a_rate_that_overflows_does_not_poison_the_state(put, rng, tokens, method):
    problem = layer(rng, (1, tokens))
    problem.tokens[2][...], problem.weights[0].a_log[...] = -200, 100
    _, (_, state) = problem.check(put, method=method)
    assert np.isfinite(get(state)).all()


@pytest.mark.parametrize("method", ["chunked", "recurrent"])
@pytest.mark.parametrize(
    ("heads", "dtype"), [(SMALL, "float32"), (SMALL, "float16"), (USUAL, "bfloat16")]
)
@pytest.mark.parametrize("tokens", [65, 74])
def test_a_fixed_method_gives_the_same_bits_after_a_cached_prefix(
    put, rng, method, heads, dtype, tokens
):
    problem = layer(rng, (1, tokens), dtype, heads)
    whole, expected = problem.check(put, method=method)
    states = put(problem.states)
    for start, stop in ((0, 64), (64, tokens)):
        part, _ = problem.window(start, stop).run(put, states, method=method)
        assert_same_bits(part, get(whole)[:, start:stop])
    for state, wanted in zip(states, expected, strict=True):
        assert_same_bits(state, wanted)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_float32_inputs_may_take_16_bit_matrices(put, rng, dtype):
    problem = layer(rng, (1, 70))
    y, _ = problem.check(put, 1e-2, method="chunked", matrix_dtype=dtype)
    exact, _ = problem.check(put, method="chunked")
    on_cpu = not isinstance(y, Buffer) or y.device.kind == "cpu"
    assert np.array_equal(get(y), get(exact)) == on_cpu


def test_16_bit_matrices_keep_their_bound_over_4096_tokens(cuda, rng):
    problem = layer(rng, (1, 4096), heads=USUAL)
    problem.check(Guarded(cuda), 1e-2, matrix_dtype="float16")

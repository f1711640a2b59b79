import numpy as np
import pytest

from metalrt import Batch, ops
from metalrt.ops._gdn.inputs import Heads, rule_inputs, transposed
from tests.ops.gdn.support import SMALL, USUAL, Problem
from tests.support.arrays import FLOATS, assert_close, assert_same_bits, cast, get

METHODS = ("recurrent", "chunked")
LAYOUTS = pytest.mark.parametrize("layout", [np.asarray, transposed], ids=["KV", "VK"])


def rule(*args):
    return Problem.of("gated_delta_rule", args)


@LAYOUTS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("tokens", "method"), [(1, "auto"), (8, "auto"), (70, "chunked")])
def test_the_usual_shape(put, rng, layout, dtype, tokens, method):
    *inputs, state = rule_inputs(rng, (1, tokens), USUAL, dtype)
    rule(*inputs, layout(state)).check(put, method=method, qk_l2norm=True)


@LAYOUTS
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("key_dim", "value_dim"),
    [(1, 1), (3, 130), (64, 32), (64, 96), (65, 7), (128, 32), (128, 96), (129, 33), (256, 40)],
)
def test_any_head_sizes(put, rng, layout, method, key_dim, value_dim):
    *inputs, state = rule_inputs(rng, (1, 19), Heads(1, 2, key_dim, value_dim))
    rule(*inputs, layout(state)).check(put, method=method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("head_map", ["grouped", "tiled"])
def test_head_maps_and_scale(put, rng, method, head_map):
    problem = rule(*rule_inputs(rng, (2, 5), Heads(2, 6, 16, 8)))
    problem.check(put, method=method, head_map=head_map, scale=-0.37)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("tokens", [17, 63, 64, 65, 200])
def test_lengths_around_the_chunk_size(put, rng, method, tokens):
    rule(*rule_inputs(rng, (1, tokens), Heads(1, 1, 64, 24))).check(put, method=method)


@pytest.mark.parametrize("method", METHODS)
def test_slices_of_one_projection_and_head_major_views(put, rng, method):
    problem = rule(*rule_inputs(rng, (2, 9), SMALL, "bfloat16"))
    o, (state,) = problem.check(put, method=method)

    q, k, v, g, beta = problem.tokens
    joined = np.concatenate([x.reshape(2, 9, -1) for x in (q, k, v)], axis=2)
    parts = np.split(joined, [q[0, 0].size, 2 * q[0, 0].size], axis=2)
    slices = [part.reshape(x.shape) for part, x in zip(parts, (q, k, v), strict=True)]
    head_major = [np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2) for x in problem.tokens]
    for tokens in ((*slices, g, beta), tuple(head_major)):
        other, (other_state,) = problem.replace(tokens=tokens).run(put, method=method)
        assert_same_bits(other, o)
        assert_same_bits(other_state, state)


@pytest.mark.parametrize("method", METHODS)
def test_each_input_has_its_own_dtype(put, rng, method):
    *inputs, state = rule_inputs(rng, (1, 20), SMALL)
    dtypes = ("float16", "bfloat16", "float32", "bfloat16", "float16")
    rule(*map(cast, inputs, dtypes), state).check(put, method=method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("decay", ["none", "strong", "infinite", "all infinite", "one huge"])
def test_extreme_decays(put, rng, method, dtype, decay):
    q, k, v, g, beta, state = rule_inputs(rng, (1, 100), Heads(1, 1, 64, 16), dtype)
    where, value = {
        "none": (slice(None), 0),
        "strong": (slice(None), -20),
        "infinite": ([0, 5, 6, 63, 64, 90], -np.inf),
        "all infinite": (slice(None), -np.inf),
        "one huge": (3, -1e4),
    }[decay]
    g[0, where] = value
    o, _ = rule(q, k, v, g, beta, state).check(put, method=method)
    assert np.isfinite(get(o).astype(np.float32)).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_one_key_repeated_does_not_blow_up(put, rng, method, dtype):
    q, k, v, g, beta, state = rule_inputs(rng, (1, 130), Heads(1, 1, 64, 16), dtype)
    k[...], g[...], beta[...] = k[:, :1], 0, 0.99
    rule(q, k, v, g, beta, state).check(put, method=method, qk_l2norm=True)


@pytest.mark.parametrize(
    ("spread", "beta", "limit"), [(0.05, 1, 5e-3), (0.01, 1, 5e-3), (0, 2, 0.1)]
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_keys_that_are_nearly_alike(put, rng, spread, beta, limit, dtype):
    """The deltas nearly cancel. At beta = 2 a key's errors are never forgotten."""
    _, k, v, g, betas, state = rule_inputs(rng, (1, 1024), Heads(1, 1, 128, 16), dtype)
    k = cast(rng.standard_normal(128) + spread * rng.standard_normal(k.shape), dtype)
    problem = rule(k, k, v, 0 * g, np.full_like(betas, beta), state)
    problem.check(put, limit, method="chunked", qk_l2norm=True)


@pytest.mark.parametrize("tokens", [512, 2048])
def test_the_error_grows_with_the_tokens_that_the_state_remembers(put, rng, tokens):
    """A constant g is rounded the same way at every step."""
    q, k, v, g, beta, state = rule_inputs(rng, (1, tokens), Heads(1, 1, 64, 8))
    problem = rule(q, k, v, np.full_like(g, -1e-4), np.full_like(beta, 0.02), state)
    problem.check(put, 1e-5 + 1e-7 * tokens)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("dtype", "key_dim"), [("float32", 24), ("bfloat16", 128), ("float16", 64)]
)
@pytest.mark.parametrize(
    ("name", "token"), [("v", 63), ("v", 37), ("k", 50), ("g", 41), ("beta", 9)]
)
def test_a_value_that_is_not_finite_spoils_nothing_earlier(
    put, rng, method, dtype, key_dim, name, token
):
    problem = rule(*rule_inputs(rng, (1, 64), Heads(1, 1, key_dim, 20), dtype))
    clean = get(problem.run(put, method=method)[0])
    array = problem.tokens[["q", "k", "v", "g", "beta"].index(name)]
    array[0, token].reshape(-1)[-1] = np.inf if name in "kv" else np.nan
    o, (state,) = get(problem.run(put, method=method))
    spoilt = np.zeros(o.shape, bool)
    spoilt[0, token:, 0, 19 if name == "v" else 0 :] = True
    assert_same_bits(o[~spoilt], clean[~spoilt])
    assert not np.isfinite(o[spoilt]).any()
    assert not np.isfinite(state[..., -1]).any()


@pytest.mark.parametrize("method", METHODS)
def test_zero_queries_and_keys_survive_the_norm(put, rng, method):
    q, k, *rest = rule_inputs(rng, (1, 6), SMALL)
    q[:, 1], k[:, 2] = 0, 0
    k[:, 4] *= 1e-3
    rule(q, k, *rest).check(put, method=method, qk_l2norm=True)


def test_decay_near_one_is_within_four_ulp(put):
    g = -np.geomspace(1e-9, 0.1, 40, dtype=np.float32).reshape(1, 1, -1)
    keys, values = np.zeros((1, 1, 1, 4), np.float32), np.zeros((1, 1, 40, 4), np.float32)
    state = put(np.ones((1, 40, 4, 4), np.float32))
    ops.gated_delta_rule(*put((keys, keys, values, g, -g)), state)
    assert np.abs(get(state)[0, :, 0, 0] - np.exp(g.ravel().astype(float))).max() <= 4 * 2.0**-24


def test_float32_does_not_lose_its_low_bits_in_matrix_products(put, rng):
    problem = rule(*rule_inputs(rng, (1, 64), Heads(1, 1, 128, 32)))
    chunked, stepped = (problem.run(put, method=method)[0] for method in METHODS)
    assert_close(chunked, get(stepped), 1e-5)


def test_more_sequences_than_one_axis_of_a_grid_holds(put, rng):
    slots = np.full(2**15 + 2, -1, np.int32)
    slots[[1, -1]] = 1, 0
    arguments = rule_inputs(rng, (len(slots), 1), Heads(1, 1, 64, 32), "bfloat16", slots=2)
    rule(*arguments).check(put, batch=Batch(slots=slots))

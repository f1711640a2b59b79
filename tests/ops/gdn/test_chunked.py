"""The edges of the GPU's chunked delta rule. test_delta_rule.py has what every method must do."""

import numpy as np
import pytest

import metalrt
from metalrt import Batch, ops, reference
from metalrt._plan.plan import Target
from metalrt.ops._gdn.inputs import Heads, rule_inputs
from tests.metal import standin
from tests.ops.gdn.support import Problem
from tests.support.arrays import Guarded, assert_close, assert_same_bits, cast, get
from tests.support.plans import plan_of, scratch_bytes

NARROW = Heads(1, 2, 40, 18)


@pytest.fixture
def put(gpu):
    guarded = Guarded(gpu)
    yield guarded
    guarded.check()


def rule(*args):
    return Problem.of("gated_delta_rule", args)


def indices(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("keep", [0, 1, 31, 32, 33, 64, 70])
@pytest.mark.parametrize("outputs", [True, False])
def test_keep_anywhere_in_a_chunk(put, rng, keep, outputs):
    problem = rule(*rule_inputs(rng, (2, 70), NARROW))
    problem.check(put, method="chunked", batch=Batch(keep=[keep, 70 - keep]), outputs=outputs)


def test_tokens_that_are_not_kept_cannot_reach_the_state(put, rng):
    problem = rule(*rule_inputs(rng, (1, 50), NARROW))
    options = {"method": "chunked", "batch": Batch(keep=[37])}
    _, (clean,) = problem.run(put, **options)
    for array in problem.tokens:
        array[:, 37:] = np.nan
    assert_same_bits(problem.run(put, **options)[1][0], clean)


@pytest.mark.parametrize("method", ["auto", "chunked"])
def test_prefills_among_many_decode_steps(put, rng, method):
    lengths = [1] * 20 + [131] + [1] * 15 + [0, 129, 130, 2]
    keep = [length - (length > 100) * 28 for length in lengths]
    offsets = np.cumsum([3, *lengths], dtype=np.int32)
    inputs = rule_inputs(rng, (1, offsets[-1] + 2), Heads(1, 1, 40, 18), slots=len(lengths))
    rule(*inputs).check(put, method=method, batch=Batch(offsets=offsets, keep=keep))


@pytest.mark.parametrize("method", ["auto", "chunked"])
def test_offsets_that_go_back_are_raised(put, rng, method):
    offsets = indices(5, 140, 20, -7, 150, 90, 290, 2**31 - 1, 0)
    inputs = rule_inputs(rng, (1, 300), Heads(1, 1, 40, 18), slots=8)
    rule(*inputs).check(put, method=method, batch=Batch(offsets=offsets))


@pytest.mark.parametrize("head_map", ["grouped", "tiled"])
def test_more_value_heads_to_a_key_head_than_simd_groups(put, rng, head_map):
    problem = rule(*rule_inputs(rng, (1, 35), Heads(2, 10, 40, 4)))
    problem.check(put, method="chunked", head_map=head_map)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("beta", [0.99, 0.998, 1.0])
def test_a_repeated_key_with_a_constant_value(put, rng, beta, dtype):
    """The deltas are tiny differences of large terms, and any bias adds up along the chunk."""
    q, k, v, g, betas, state = rule_inputs(rng, (1, 96), NARROW, dtype)
    k[...], v[...], g[...], betas[...] = k[:, :1], v[:, :1], 0, beta
    rule(q, k, v, g, betas, state).check(put, method="chunked", qk_l2norm=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_long_keys_under_strong_decay(put, rng, dtype):
    """Without the decay, the inverse of this block would overflow float32."""
    q, k, v, g, beta, state = rule_inputs(rng, (1, 64), NARROW, dtype)
    g[...] = -20
    rule(q, k * 100, v, g, beta, state).check(put, method="chunked")


def test_float16_inputs_keep_their_precision(put, rng):
    """bfloat16 operands would give 3e-3."""
    inputs = rule_inputs(rng, (1, 40), NARROW, "float16")
    o = ops.gated_delta_rule(*put(inputs), method="chunked")
    assert_close(o, reference.gated_delta_rule(*inputs), 5e-4)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"state": 1e6}, {"scale": 1e-6}),
        ({"state": 1e25}, {"scale": 1e-25}),
        ({"state": 1e-7, "v": 1e-7}, {"scale": 1e7}),
        ({"state": 1e-12, "beta": 1e-12}, {"scale": 1e12}),
        ({"v": 1e4}, {"scale": 1e-3}),
        ({"k": 2e4}, {}),
        ({"k": 1e-4}, {}),
        ({"q": 1e4}, {}),
        ({"q": 1e4, "k": 1e4, "beta": 1e-8, "state": 1e-4}, {"qk_l2norm": False}),
        ({"q": 1e-3, "k": 1e-3, "beta": 1e6, "state": 1e3}, {"qk_l2norm": False}),
    ],
    ids=str,
)
def test_float16_inputs_with_intermediates_out_of_its_range(put, rng, sizes, options):
    names = "q", "k", "v", "g", "beta", "state"
    arrays = zip(names, rule_inputs(rng, (1, 70), NARROW), strict=True)
    q, k, v, *rest = (x * np.float32(sizes.get(name, 1)) for name, x in arrays)
    problem = rule(*(cast(x, "float16") for x in (q, k, v)), *rest)
    problem.check(put, 1e-3, method="chunked", **{"qk_l2norm": True} | options)


def test_float16_columns_of_the_state_each_keep_their_precision(put, rng):
    q, k, v, g, beta, state = rule_inputs(rng, (1, 70), NARROW, "float16")
    state *= np.geomspace(1e-15, 1e15, NARROW.value_dim, dtype=np.float32)
    problem = rule(q, k, 0 * v, g / 10, beta, state)
    options = {"method": "chunked", "outputs": False}
    (got,), (want,) = problem.run(put, **options)[1], problem.expected(**options)[1]
    for column in range(NARROW.value_dim):
        assert_close(get(got)[..., column], want[..., column], 1e-3)


@pytest.mark.parametrize("masked", [slice(5, 6), slice(32, 64)])
def test_float16_tokens_of_zeros_among_long_keys(put, rng, masked):
    q, k, v, g, beta, state = rule_inputs(rng, (1, 70), NARROW, "float16")
    k *= 5e4
    q[:, masked] = k[:, masked] = 0
    rule(q, k, v, g, beta, state).check(put, 1e-3, method="chunked", qk_l2norm=True)


@pytest.mark.parametrize("heads", [NARROW, Heads(1, 1, 144, 17)])
def test_a_float16_layer_whose_convolution_leaves_its_range(put, rng, heads):
    problem = Problem.random("gdn_layer", rng, (1, 40), "float16", heads)
    problem.tokens[0][:, 10:20] *= 1000
    problem.weights[0].conv[...] *= 100
    problem.check(put, 2e-3, method="chunked")


@pytest.mark.parametrize("kind", ["metal", "cuda"])
def test_scratch_grows_with_the_tokens_not_with_the_sequences(rng, kind):
    target = Target(kind, 32, has_matrix=True)

    def bytes_per_token(decodes):
        offsets = np.cumsum([0, 512] + [1] * decodes, dtype=np.int32)
        arrays = rule_inputs(rng, (1, offsets[-1]), NARROW, "bfloat16", slots=decodes + 1)
        batch = metalrt.Batch(offsets=offsets)
        plan = plan_of(target, ops.gated_delta_rule, *arrays, qk_l2norm=True, batch=batch)
        return scratch_bytes(plan) / offsets[-1]

    # A record for each decode step would make it 16 times as much.
    assert 0 < bytes_per_token(512) <= 3 * bytes_per_token(0)


@pytest.mark.standin
def test_a_gpu_without_matrix_units_or_bfloat(rng):
    problem = rule(*rule_inputs(rng, (1, 40), NARROW, "bfloat16"))
    with standin.playing(family=5):
        old = metalrt.Device("metal")
        assert not old._registry.target.has_matrix
        problem.check(Guarded(old), method="chunked", qk_l2norm=True)

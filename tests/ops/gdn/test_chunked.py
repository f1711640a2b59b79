"""The edges of the GPU's chunked delta rule. test_delta_rule.py has what every method must do."""

import numpy as np
import pytest

import metalrt
from metalrt import Batch, ops, reference
from metalrt._plan.plan import Target
from metalrt.ops._gdn.inputs import Heads, rule_inputs
from tests.metal import standin
from tests.ops.gdn.support import Problem
from tests.support.arrays import Guarded, assert_close, assert_same_bits, cast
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


@pytest.mark.parametrize("beta", [0.99, 0.998, 1.0])
def test_a_repeated_key_with_a_constant_value(put, rng, beta):
    """The deltas are tiny differences of large terms, and any bias adds up along the chunk."""
    q, k, v, g, betas, state = rule_inputs(rng, (1, 96), NARROW, "bfloat16")
    k[...], v[...], g[...], betas[...] = k[:, :1], v[:, :1], 0, beta
    rule(q, k, v, g, betas, state).check(put, method="chunked", qk_l2norm=True)


def test_long_keys_under_strong_decay(put, rng):
    """Without the decay, the inverse of this block would overflow float32."""
    q, k, v, g, beta, state = rule_inputs(rng, (1, 64), NARROW)
    g[...] = -20
    rule(q, k * 100, v, g, beta, state).check(put, method="chunked")


def test_float16_inputs_keep_their_precision(put, rng):
    """bfloat16 operands would give 3e-3."""
    inputs = rule_inputs(rng, (1, 40), NARROW, "float16")
    o = ops.gated_delta_rule(*put(inputs), method="chunked")
    assert_close(o, reference.gated_delta_rule(*inputs), 5e-4)


@pytest.mark.parametrize(("state_size", "key_size"), [(1e6, 1), (1, 2e4), (1e-7, 1)])
def test_float16_inputs_with_intermediates_out_of_its_range(put, rng, state_size, key_size):
    q, k, v, g, beta, state = rule_inputs(rng, (1, 40), NARROW)
    inputs = (cast(x, "float16") for x in (q, k * key_size, v * min(state_size, 1)))
    problem = rule(*inputs, g, beta, state * np.float32(state_size))
    problem.check(put, method="chunked", qk_l2norm=True, scale=1 / state_size)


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

import numpy as np
import pytest

from metalrt import ops, reference
from tests.support.arrays import FLOATS, cast, get, normal
from tests.support.layouts import relaid


def assert_gates(result, expected):
    for gate, want in zip(get(result), expected, strict=True):
        assert gate.dtype == np.float32
        np.testing.assert_allclose(gate, want, rtol=2e-5, atol=1e-37)


def gates_of(put, a, b=0.0, dtype="float32"):
    a, b = (cast(x, dtype) for x in np.broadcast_arrays(np.atleast_1d(a), b))
    zeros = np.zeros(a.shape, np.float32)
    return get(ops.gdn_gating(*put((a, b, zeros, zeros))))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(32,), (3, 7, 48), (2, 1, 3, 5), (700, 1), (0, 4), (3, 0)])
def test_matches_the_reference(put, rng, dtype, shape):
    heads = shape[-1]
    a, b = normal(rng, shape, dtype, 6), normal(rng, shape, dtype, 6)
    args = a, b, normal(rng, heads), normal(rng, heads, dtype)
    out = put.poisoned(shape), put.poisoned(shape)
    ops.gdn_gating(*put(args), out=out)
    assert_gates(out, reference.gdn_gating(*args))


def test_softplus_holds_at_both_ends(put):
    g, _ = gates_of(put, [100, -17, 1e30, -200])
    np.testing.assert_allclose(g, [-100, -4.1399376e-8, -1e30, 0], rtol=2e-5)


def test_each_element_is_accurate_over_the_whole_range(put):
    x = np.linspace(-80, 100, 4001, dtype=np.float32)
    assert_gates(gates_of(put, x, x), reference.gdn_gating(x, x, 0, 0))


def test_decay_near_one_is_within_four_ulp(put):
    a = np.linspace(-25, -3, 500, dtype=np.float32)
    decay = np.exp(gates_of(put, a)[0].astype(np.float64))
    assert np.abs(decay - np.exp(reference.gdn_gating(a, a, 0, 0)[0])).max() <= 4 * 2.0**-24


def test_beta_is_not_rounded_to_its_input_type(put):
    _, beta = gates_of(put, 0.0, 0.5, "bfloat16")
    assert beta[0] == pytest.approx(0.62245935, rel=2e-7)


def test_infinities_and_nan(put):
    special = [np.inf, -np.inf, np.nan]
    g, beta = gates_of(put, special, special)
    np.testing.assert_array_equal(g, [-np.inf, 0, np.nan])
    np.testing.assert_array_equal(beta, [1, 0, np.nan])


def test_a_rate_that_overflows_meets_a_step_that_vanishes(put):
    a_log = np.array([100, 100, 95, 1000, 100, -200], np.float32)
    a, zeros = np.array([-200, -101, -80, -998, 0, np.inf], np.float32), np.zeros(6, np.float32)
    expected = [0, -np.exp(-1), -np.exp(15), -np.exp(2), -np.inf, -np.inf], zeros + 0.5
    assert_gates(ops.gdn_gating(*put((a, zeros, a_log, zeros))), expected)
    np.testing.assert_allclose(reference.gdn_gating(a, a, a_log, 0)[0][1:4], expected[0][1:4])
    g, _ = get(ops.compute_g_beta(*put((a, zeros, zeros, zeros - np.inf)), log_decay=True))
    assert (g == -np.inf).all()


def test_compute_g_beta_has_the_opposite_sign_unless_asked(put, rng):
    a, b, a_log, dt_bias = (normal(rng, shape) for shape in ((5, 6), (5, 6), 6, 6))
    g, beta = reference.gdn_gating(a, b, a_log, dt_bias)
    args = put((a, b, dt_bias, -np.exp(a_log)))
    assert (g < 0).all()
    assert_gates(ops.compute_g_beta(*args), (-g, beta))
    assert_gates(ops.compute_g_beta(*args, log_decay=True), (g, beta))


def test_any_layouts_and_dtypes(put, rng):
    for _ in range(12):
        shape = tuple(rng.integers(1, 6, rng.integers(1, 5)))
        shapes = shape, shape, shape[-1:], shape[-1:]
        args = tuple(relaid(rng, normal(rng, s, str(rng.choice(FLOATS)))) for s in shapes)
        blank = np.full(shape, np.nan, np.float32)
        out = put((relaid(rng, blank, written=True), relaid(rng, blank, written=True)))
        ops.gdn_gating(*put(args), out=out)
        assert_gates(out, reference.gdn_gating(*args))


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        ("gdn_gating", [(), (), (1,), (1,)], r"a must have shape \[..., Hv\]"),
        ("gdn_gating", [(2, 4), (4,), (4,), (4,)], r"b must have shape \[2, 4\], got \[4\]"),
        ("gdn_gating", [(2, 4), (2, 4), (2,), (4,)], r"a_log must have shape \[4\]"),
        ("gdn_gating", [(2, 4), (2, 4), (4,), (1, 4)], r"dt_bias must have shape \[4\]"),
        ("compute_g_beta", [(2, 4), (2, 4), (4,), (3,)], r"ssm_a must have shape \[4\]"),
    ],
)
def test_bad_shapes_are_refused(op, shapes, message):
    with pytest.raises(ValueError, match=f"{op}: {message}"):
        getattr(ops, op)(*(np.zeros(shape, np.float32) for shape in shapes))

import numpy as np
import pytest

from metalrt import ops, reference
from tests.support.arrays import FLOATS, assert_close, normal, tolerance


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1,), (2, 3, 33), (5, 576), (2, 5121), (0, 8), (3, 0)])
def test_it_matches_the_reference(put, rng, shape, dtype):
    x, weight = normal(rng, shape, dtype, 3), normal(rng, shape[-1:], "bfloat16")
    y = ops.rms_norm(*put((x, weight)), eps=0.5, out=put.poisoned(shape, dtype))
    assert_close(y, reference.rms_norm(x, weight, eps=0.5), tolerance(dtype))


def test_a_known_row(put):
    x, weight = np.array([3e5, -4e5], np.float32), np.array([1, 2], np.float32)
    assert_close(ops.rms_norm(*put((x, weight))), [0.6 * 2**0.5, -1.6 * 2**0.5], 1e-6)


def test_any_strides(put, rng):
    x, weight = normal(rng, (40, 3, 4)).T[::-1], normal(rng, (80,))[::2]
    out = put.poisoned((3, 4, 41)).swapaxes(0, 1)[..., 1:]
    assert_close(ops.rms_norm(*put((x, weight)), out=out), reference.rms_norm(x, weight), 1e-5)


@pytest.mark.parametrize(
    ("shape", "width", "eps", "words"),
    [
        ((), 1, 0, r"x must have shape \[..., D\]"),
        ((2, 4), 5, 0, r"weight must have shape \[4\], got \[5\]"),
        ((4,), 4, -1, "eps must not be negative"),
    ],
)
def test_bad_arguments_are_named(shape, width, eps, words):
    with pytest.raises(ValueError, match=f"rms_norm: {words}"):
        ops.rms_norm(np.ones(shape, np.float32), np.ones(width, np.float32), eps=eps)


@pytest.mark.parametrize("gains", [None, (3100,), (3, 3100)])
@pytest.mark.parametrize("over", ["x", "residual"])
def test_a_residual_and_a_scale_in_place(put, rng, gains, over):
    arguments = {"x": normal(rng, (2, 3, 3100)), "residual": normal(rng, (2, 3, 6200))[..., ::2]}
    arguments["weight"] = gains and normal(rng, gains, "float16")
    placed = put(arguments)
    ops.rms_norm(**placed, scale=0.3, out=placed[over])
    assert_close(placed[over], reference.rms_norm(**arguments, scale=0.3), 1e-5)

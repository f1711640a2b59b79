import numpy as np
import pytest

from metalrt import ops, reference
from tests.support.arrays import FLOATS, assert_close, get, normal, tolerance

ACTIVATIONS = [None, "silu", "gelu_tanh", "sigmoid", "tanh", "signed_sqrt"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((), ()),
        ((5, 1030), (5, 1030)),
        ((2, 3, 7), (7,)),
        ((2, 1, 4, 1), (3, 1, 5)),
        ((3,), (2, 1)),
        ((0, 4), (4,)),
    ],
)
def test_add_and_multiply_broadcast(put, rng, first, second, dtype):
    x, other = normal(rng, first, dtype), normal(rng, second, "bfloat16")
    shape = np.broadcast_shapes(first, second)
    for operand in (other, -2.5):
        y = ops.add(*put((x, operand)), scale=0.3)
        assert_close(y, reference.add(x, operand, scale=0.3), tolerance(dtype))
        assert_close(ops.multiply(*put((x, operand))), reference.multiply(x, operand), 5e-3)
    y = ops.multiply(*put((x, other)), out=put.poisoned(shape, dtype))
    assert_close(y, reference.multiply(x, other), tolerance(dtype))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_accurate_at_every_size(put, activation):
    sizes = np.geomspace(1e-9, 1e9, 400, dtype=np.float32)
    x = np.concatenate([sizes, -sizes, np.array([0, np.nan], np.float32)])
    y = get(ops.elementwise(put(x), activation))
    np.testing.assert_allclose(y, reference.elementwise(x, activation), rtol=2e-5, atol=1e-14)


def test_the_twins_activations_are_those_of_torch(rng):
    import torch
    from transformers.activations import ACT2FN

    x = normal(rng, 99, scale=4)
    for ours in ("silu", "gelu_tanh", "sigmoid", "tanh"):
        theirs = ACT2FN[ours.replace("gelu", "gelu_pytorch")](torch.from_numpy(x).double())
        assert_close(reference.elementwise(x, ours), theirs.numpy(), 1e-12)


@pytest.mark.parametrize("sum_axis", [-1, -2])
@pytest.mark.parametrize("shape", [(3, 4, 70), (2, 1, 1), (2, 5000), (2, 0, 3), (2, 3, 0)])
def test_sums(put, rng, shape, sum_axis):
    x, times = normal(rng, shape), normal(rng, shape[1:], "float16")
    options = {"times": times, "input_scale": 0.5, "scale": 0.25, "sum_axis": sum_axis}
    options["residual"] = normal(rng, (2, *x.sum(sum_axis).shape))
    y = ops.elementwise(put(x), "sigmoid", **put(options))
    assert_close(y, reference.elementwise(x, "sigmoid", **options), 1e-5)


def test_gated_streams_in_place_and_with_any_strides(put, rng):
    gates, streams = normal(rng, (3, 9))[:, 5:, None], normal(rng, (37, 4, 3)).T
    update = normal(rng, (3, 1, 74))[::-1, :, ::2]
    placed = put(streams)
    ops.elementwise(put(gates), "sigmoid", scale=2, times=put(update), residual=placed, out=placed)
    expected = reference.elementwise(gates, "sigmoid", scale=2, times=update, residual=streams)
    assert_close(placed, expected, 1e-5)


def ones(*shape):
    return np.ones(shape, np.float32)


X = ones(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.add(X, ones(2)), r"add: other must .* against \[2, 3\], got \[2\]"),
        (lambda: ops.add(X, None), "must be a number, got None"),
        (lambda: ops.multiply(X, np.inf), "be finite"),
        (lambda: ops.multiply(X, X[0], out=X), "must not overlap other"),
        (lambda: ops.multiply(ones(1, 1, 1, 1, 2), 2), "x must have at most 4 axes"),
        (lambda: ops.elementwise(X, "relu"), "activation must be one of None, 'silu'"),
        (lambda: ops.elementwise(X[0], sum_axis=-2), "sum_axis must be an axis"),
        (lambda: ops.elementwise(X, sum_axis=-1, residual=ones(3)), "residual must have a shape"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

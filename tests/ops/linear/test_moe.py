import numpy as np
import pytest

from metalrt import ops, reference
from tests.ops.linear.matrices import matrix
from tests.support.arrays import assert_close, assert_same_bits, get, normal


def feed_forward(dev, rng, formats, width, hidden, *experts):
    shapes = [(*experts, hidden, width)] * 2 + [(*experts, width, hidden)]
    return tuple(matrix(rng, *pair, dev)[0] for pair in zip(formats, shapes, strict=True))


def layer(dev, rng, experts=6, width=64, hidden=32, formats=("Q4_0",) * 3, router="F32"):
    return matrix(rng, router, (experts, width), dev)[0], *feed_forward(
        dev, rng, formats, width, hidden, experts
    )


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize(("k", "normalize"), [(1, False), (3, True), (35, False)])
def test_float32_experts_of_odd_sizes(put, rng, rows, k, normalize):
    arguments = normal(rng, (rows, 37)), *layer(put.dev, rng, 35, 37, 9, ("F32",) * 3)
    y = ops.moe(*put(arguments), k=k, normalize=normalize, out=put.poisoned((rows, 37)))
    assert_close(y, reference.moe(*arguments, k=k, normalize=normalize), 1e-5)


@pytest.mark.parametrize(("rows", "width"), [(1, 40), (5, 40), (70, 40), (1, 96), (5, 96)])
def test_mixed_types_with_everything_fused(put, rng, rows, width):
    """A shared expert as wide as the others is in their dispatch on a GPU."""
    weights = layer(put.dev, rng, 5, 256, 96, ("Q4_K", "Q6_K", "Q8_0"), router="MLX8/64/bfloat16")
    shared = (
        *feed_forward(put.dev, rng, ("BF16", "Q8_0", "BF16"), 256, width),
        normal(rng, 256, "float16", 0.1),
    )
    x = normal(rng, (1, rows, 256), scale=0.01)
    terms = {"shared": shared, "norm": normal(rng, 256)}
    placed = put(x)
    ops.moe(placed, *weights, k=2, **put(terms), residual=placed, out=placed)
    assert_close(placed, reference.moe(x, *weights, k=2, **terms, residual=x), 2e-2)


def test_more_tokens_than_a_pass_takes(put, rng):
    arguments = normal(rng, (1100, 8)), *layer(put.dev, rng, 5, 8, 4, ("F32",) * 3)
    terms = {"shared": (*feed_forward(put.dev, rng, ("F32",) * 3, 8, 4), normal(rng, (1, 8)))}
    terms["residual"] = normal(rng, (8, 1100)).T
    y = ops.moe(*put(arguments), k=3, **put(terms))
    assert_close(y, reference.moe(*arguments, k=3, **terms), 1e-5)


@pytest.mark.parametrize("rows", [1, 20])
def test_ties_go_to_the_lower_expert_and_no_other_is_read(put, rng, rows):
    x = normal(rng, (rows, 8))
    gate, up, down = normal(rng, (3, 40, 8, 8))
    expected = sum(reference.linear(reference.swiglu(x, gate[e], up[e]), down[e]) for e in (0, 1))
    gate[2:] = np.nan
    weights = [
        ops.Weight.from_array(a, device=put.dev)
        for a in (np.zeros((40, 8), np.float32), gate, up, down)
    ]
    assert_close(ops.moe(put(x), *weights, k=2), expected / 2, 1e-5)


@pytest.mark.parametrize("rows", [4, 40])
def test_a_bad_row_spoils_only_itself(put, rng, rows):
    weights, x = layer(put.dev, rng), normal(rng, (rows, 64))
    clean = get(ops.moe(put(x), *weights, k=2))
    x[0, 3], x[1] = np.nan, np.inf
    spoiled = get(ops.moe(put(x), *weights, k=2))
    assert np.isnan(spoiled[:2]).all()
    assert_same_bits(spoiled[2:], clean[2:])


def test_a_replay_routes_afresh_and_the_vector_may_be_a_weight(dev, rng):
    shapes = [(6, 64), (6, 32, 64), (6, 32, 64), (6, 64, 32), (32, 64), (32, 64), (64, 32), (1, 64)]
    weights = [matrix(rng, "Q4_0", shape, dev)[0] for shape in shapes]
    x = dev.zeros((2, 64))
    with dev.capture() as graph:
        y = ops.moe(x, *weights[:4], k=2, shared=tuple(weights[4:]))
    for values in normal(rng, (3, 2, 64)):
        x.copy_from(values)
        graph.replay()
        assert_close(y, reference.moe(values, *weights[:4], k=2, shared=weights[4:]), 2e-2)


@pytest.mark.parametrize(("count", "k"), [(3, 3), (130, 4), (512, 10), (600, 40)])
@pytest.mark.parametrize("normalize", [False, True])
def test_route_with_a_bias_and_scales(put, rng, count, k, normalize):
    """The bias has ties, which the last row leaves unbroken."""
    x, router = normal(rng, (1, 3, 40)), matrix(rng, "F32", (count, 40), put.dev)[0]
    x[0, 2] = 0
    terms = {"bias": rng.integers(0, 9, 2 * count).astype(np.float16)[::2], "norm": normal(rng, 40)}
    terms |= {"scales": normal(rng, count, "bfloat16"), "k": k, "normalize": normalize}
    out = put.poisoned((1, k, 3), "int32").swapaxes(1, 2), put.poisoned((1, 3, k))
    ops.route(put(x), router, **put(terms), out=out)
    for result, expected in zip(out, reference.route(x, router, **terms), strict=True):
        assert_close(result, expected, 1e-5)


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize(("format", "bound"), [("F32", 1e-5), ("Q8_0", 2e-2)])
def test_experts_with_biases_skip_those_out_of_range(put, rng, rows, format, bound):
    width = 37 if format == "F32" else 64
    weights = feed_forward(put.dev, rng, (format,) * 3, width, width, 5)
    chosen = rng.integers(0, 5, (4, rows), np.int32).T
    chosen[::2, 1], chosen[::3, 3], chosen[1:2] = -1, 5, 2**31 - 1
    arguments = normal(rng, (rows, width)), (chosen, normal(rng, (rows, 4))), *weights
    gate_up = normal(rng, (5, 2 * width), "bfloat16")
    terms = {"biases": (gate_up[:, ::2], gate_up[:, 1::2], normal(rng, (5, width)))}
    terms |= {"activation": "clamped_silu", "limit": 1.5, "norm": normal(rng, width)}
    y = ops.experts(*put(arguments), **put(terms), out=put.poisoned((rows, width)))
    assert_close(y, reference.experts(*arguments, **terms), bound)


@pytest.mark.parametrize("rows", [2, 40])
def test_the_shared_expert_has_the_activation_but_no_biases(put, rng, rows):
    arguments = normal(rng, (rows, 64)), *layer(put.dev, rng)
    terms = {"shared": (*feed_forward(put.dev, rng, ("Q4_0",) * 3, 64, 96), normal(rng, 64) / 8)}
    terms["biases"] = tuple(normal(rng, (6, size)) for size in (32, 32, 64))
    terms |= {"router_bias": normal(rng, 6), "activation": "clamped_silu", "k": 2}
    assert_close(ops.moe(*put(arguments), **put(terms)), reference.moe(*arguments, **terms), 2e-2)

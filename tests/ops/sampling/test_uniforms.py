import numpy as np
import pytest

from metalrt import ops, reference
from tests.ops.sampling.support import assert_distributed, ints
from tests.support.arrays import get
from tests.support.layouts import garbage, relaid


def test_gives_threefrys_published_first_word(put):
    values = get(ops.uniforms(put(ints([0])), 0, 1))
    assert values.tolist() == [[(0x6B200159 >> 8) / 2**24]]


def test_the_reference_is_mlxs_threefry():
    import mlx.core as mx

    # MLX hashes the counter (0, 1) for two words, and scales the first to [0, 1).
    key = mx.array([0x89ABCDEF, 0x01234567], mx.uint32)
    first = mx.random.uniform(shape=(2,), key=key, stream=mx.cpu)[0].item()
    assert reference.uniforms(0x0123456789ABCDEF, 0, 2)[0, 1] == pytest.approx(first, abs=2**-23)


@pytest.mark.parametrize(("lanes", "count"), [(1, 1), (5, 15), (3, 1100), (0, 4), (2, 0)])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_has_the_references_bits_in_any_layout(put, rng, dtype, lanes, count):
    limits = np.iinfo(dtype)
    seeds, positions = rng.integers(limits.min, limits.max, lanes, dtype), garbage(rng, lanes)
    out = put(relaid(rng, np.full((lanes, count), np.nan, np.float32), written=True))
    ops.uniforms(put(relaid(rng, seeds)), put(relaid(rng, positions)), count, out=out)
    np.testing.assert_array_equal(get(out), reference.uniforms(seeds, positions, count))


@pytest.mark.parametrize("seed", [7, -1, 2**62 + 1])
def test_takes_numbers_and_lists(put, seed):
    expected = reference.uniforms(seed, [3, 4], 2)
    np.testing.assert_array_equal(get(ops.uniforms(seed, put(ints([3, 4])), 2)), expected)
    np.testing.assert_array_equal(get(ops.uniforms(put(np.full(2, seed)), [3, 4], 2)), expected)
    np.testing.assert_array_equal(ops.uniforms([seed] * 2, [3, 4], 2), expected)
    np.testing.assert_array_equal(ops.uniforms(seed, 3, 5)[:, :2], expected[:1])


def test_neighbouring_seeds_positions_and_draws_are_independent():
    steps = np.arange(4096, dtype=np.int32)
    by_seed, by_position = ops.uniforms(steps, 0, 2), ops.uniforms(0, steps, 2)
    pairs = [
        (by_seed[::2, 0], by_seed[1::2, 0]),
        (by_position[::2, 0], by_position[1::2, 0]),
        (by_position[:, 0], by_position[:, 1]),
        (by_position[:-1, 1], by_position[1:, 0]),
        (by_seed[1:, 0], by_position[1:, 0]),
    ]
    for first, second in pairs:
        assert_distributed(8 * ints(8 * first) + ints(8 * second), np.full(64, 1 / 64))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2], [1, 2, 3], 1), ValueError, r"positions must be a number or have shape \[2\]"),
        (([[1]], 0, 1), ValueError, r"seeds must be a number or have shape \[L\]"),
        ((0, 0, -1), ValueError, "count must be in 0.."),
        ((0, 0, 1.0), TypeError, "count must be an int"),
        ((np.zeros(2, np.float32), 0, 1), TypeError, "seeds must be int32 or int64"),
        ((0.5, 0, 1), TypeError, "seeds must hold integers"),
    ],
)
def test_refuses(arguments, error, message):
    with pytest.raises(error, match=f"uniforms: {message}"):
        ops.uniforms(*arguments)

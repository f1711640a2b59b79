import numpy as np
import pytest

from metalrt import ops, reference
from metalrt._cases import map_arrays
from tests.support.arrays import assert_close, get, normal

# These reach a step, a window of drafts and a prefill, with and without the matrix kernel.
every_form = pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, "float16"), (5, "bfloat16"), (20, "float16"), (19, "float32")]
)


def ints(*values):
    return np.array(values, np.int32)


def inputs(rng, tokens, heads, dim, cache, dtype="float32", rows=1, activations="float32"):
    """q, k, v and both caches. `heads` is (H, Hkv), and `cache` its first two axes."""
    counts = heads[0], heads[1], heads[1]
    new = [normal(rng, (rows, tokens, count, dim), activations) for count in counts]
    return *new, *(normal(rng, (*cache, heads[1], dim), dtype) for _ in range(2))


def rope(rng, dim, turned=None, **options):
    frequencies = np.geomspace(1, 1e-6, dim // 2 if turned is None else turned, dtype=np.float32)
    gains = {name: 1 + normal(rng, dim, scale=0.3) for name in ("q_norm", "k_norm")}
    return ops.Rope(frequencies, **gains | options)


def check(put, arrays, start_pos, **options):
    """Compares the result and both caches with the twin's, and returns all three."""
    q = arrays[0]
    exact = all(x.dtype == np.float32 for x in (q, *arrays[3:]))
    expected_caches = map_arrays(np.copy, arrays[3:])
    with np.errstate(invalid="ignore"):
        expected = reference.attention(*arrays[:3], *expected_caches, start_pos, **options)
    placed = put(arrays)
    out = None if expected is None else put.poisoned(q.shape, q.dtype)
    result = ops.attention(*placed, put(start_pos), **put(options), out=out)
    assert result is out
    if expected is not None:
        assert_close(result, expected, 1e-5 if exact else 6e-3)
    for cache, before, wanted in zip(placed[3:], arrays[3:], expected_caches, strict=True):
        # Keys that lie halfway between two 16-bit numbers may round either way.
        bits, cache = f"u{before.itemsize}", get(cache)
        stored = (before.view(bits) != wanted.view(bits)).any((2, 3))
        assert_close(cache[stored], wanted[stored], 1e-6 if before.itemsize == 4 else 1e-3)
        np.testing.assert_array_equal(cache.view(bits)[~stored], before.view(bits)[~stored])
    return get((result, *placed[3:]))

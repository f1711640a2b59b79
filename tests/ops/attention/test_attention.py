import numpy as np
import pytest

from metalrt import Batch, ops, reference
from metalrt._cases import map_arrays
from tests.ops.attention.support import check, every_form, inputs, ints, rope
from tests.support.arrays import FLOATS, assert_close, assert_same_bits, cast, get, normal


def test_a_worked_example(put):
    q, k = np.array([[[[0, np.log(3)]]], [[[1, 0]]]], np.float32)[:, None]
    v = np.array([[[[8, 0]]]], np.float32)
    keys, values = (np.array([[[x], [[9, 9]]]], np.float32) for x in ([0, 0], [0, 4]))
    # A quarter turn makes q (-ln 3, 0) and k (0, 1); the old key of (-1, 0) then weighs 3 to 1.
    keys[0, 0, 0, 0] = -1
    options = {"rope": ops.Rope([np.pi / 2]), "scale": 1, "gate": np.zeros_like(q)}
    y, keys, values = check(put, (q, k, v, keys, values), 1, **options)
    np.testing.assert_allclose(y.ravel(), [1, 1.5], rtol=1e-6)
    np.testing.assert_allclose(keys.ravel(), [-1, 0, 0, 1], atol=1e-6)
    assert values.ravel().tolist() == [0, 4, 8, 0]


@pytest.mark.parametrize(
    ("heads", "dim", "turned", "dtype"),
    [((9, 3), 64, 32, "float16"), ((8, 2), 128, 64, "bfloat16"), ((6, 1), 256, 32, "float16")],
)
@pytest.mark.parametrize("tokens", [1, 8, 18])
def test_a_models_call(put, rng, heads, dim, turned, dtype, tokens):
    """Views of one projection, in which q and the gate alternate, over shuffled pages."""
    joined = normal(rng, (1, tokens, 2 * sum(heads), dim))
    both, k, v = np.split(joined, [2 * heads[0], 2 * heads[0] + heads[1]], axis=2)
    caches = inputs(rng, tokens, heads, dim, (4, 64), dtype)[3:]
    options = {"page_table": ints([0, 0, 0], [3, 1, 2]), "batch": Batch(slots=ints(1))}
    arrays, turning = (both[:, :, ::2], k, v, *caches), rope(rng, dim, turned)
    check(put, arrays, ints(60), rope=turning, gate=both[:, :, 1::2], **options)


@pytest.mark.parametrize("dim", [1, 7, 24, 80, 130, 192])
@pytest.mark.parametrize(("tokens", "dtype"), [(2, "float32"), (17, "bfloat16")])
def test_any_head_size(put, rng, dim, tokens, dtype):
    check(put, inputs(rng, tokens, (2, 2), dim, (1, 30), dtype), 9, rope=rope(rng, dim, dim // 3))


@pytest.mark.parametrize("activations", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_float_types(put, rng, activations, dtype):
    arrays = inputs(rng, 3, (4, 2), 32, (1, 12), dtype, activations=activations)
    gains = {name: cast(1 + normal(rng, 32), dtype) for name in ("q_norm", "k_norm")}
    check(put, arrays, 6, rope=rope(rng, 32, **gains), gate=normal(rng, (1, 3, 4, 32), dtype))


@pytest.mark.parametrize(
    "options", [{"interleaved": True}, {"scale": 1.3, "q_norm": None}, {"k_norm": None, "eps": 0.5}]
)
@pytest.mark.parametrize("turned", [0, 5, 36])
def test_rope_settings(put, rng, options, turned):
    check(put, inputs(rng, 2, (2, 1), 72, (1, 9)), 7, rope=rope(rng, 72, turned, **options))


@every_form
@pytest.mark.parametrize(("causal", "window"), [(True, 1), (True, 41), (False, None), (False, 3)])
def test_each_row_has_its_own_window(put, rng, tokens, dtype, causal, window):
    arrays = inputs(rng, tokens, (2, 1), 16, (1, 170), dtype)
    check(put, arrays, 135, causal=causal, window=window, scale=0.4)


@every_form
def test_sequences_of_a_batch(put, rng, tokens, dtype):
    arrays = inputs(rng, tokens, (4, 2), 16, (4, 50), dtype, rows=5)
    lengths = ints(tokens, tokens // 2, tokens, 0, tokens)
    batch = Batch(slots=ints(2, 0, -1, 1, 3), lengths=lengths, keep=[0] * 5, fresh=[1] * 5)
    y, _, _ = check(put, arrays, ints(0, 29, 3, 3, -1), batch=batch)
    assert not y[2:].any()
    assert not y[1, tokens // 2 :].any()


@pytest.mark.parametrize("offsets", [[2, 3, 3, 9, 11], [0, 1, 22, 22, 27]])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_packed_sequences(put, rng, offsets, dtype):
    arrays = inputs(rng, 30, (2, 1), 16, (4, 40), dtype)
    check(put, arrays, [5, 0, 17, 33], batch=Batch(offsets=offsets, slots=[3, 1, 0, 2]))


@every_form
def test_positions_beyond_the_cache_store_nothing(put, rng, tokens, dtype):
    arrays = inputs(rng, tokens, (2, 1), 16, (3, 24), dtype, rows=3)
    y, _, _ = check(put, arrays, [22, 24, 2**30 - 1], window=30)
    assert y[1, 0].any()
    assert not y[2].any()


@every_form
def test_nan_where_no_row_looks_changes_nothing(put, rng, tokens, dtype):
    arrays = inputs(rng, tokens, (2, 1), 16, (1, 200), dtype)
    clean, _, _ = check(put, arrays, 70, window=50)
    for cache in arrays[3:]:
        cache[:, :21] = cache[:, 70:] = np.nan
    assert_same_bits(ops.attention(*put(arrays), 70, window=50), clean)


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(4, "bfloat16"), (9, "bfloat16"), (20, "bfloat16"), (20, "float32")]
)
@pytest.mark.parametrize("spoilt", ["the last value", "the last key", "the oldest value"])
def test_an_infinity_spoils_only_the_rows_that_see_it(put, rng, tokens, dtype, spoilt):
    arrays = _, k, v, _, values = inputs(rng, tokens, (1, 1), 16, (1, 70), dtype)
    clean, _, _ = check(put, arrays, 40, window=30)
    where = {
        "the last value": v[0, -1],
        "the last key": k[0, -1],
        "the oldest value": values[0, 11],
    }
    where[spoilt][0, 3] = np.nan if "key" in spoilt else np.inf
    y, row = get(ops.attention(*put(arrays), 40, window=30)), -1 if "last" in spoilt else 0
    assert not np.isfinite(y[0, row]).all()
    assert_same_bits(np.delete(y, row, 1), np.delete(clean, row, 1))


@every_form
def test_a_split_with_no_visible_key_weighs_nothing(put, rng, tokens, dtype):
    """Most pages are missing, and every score is far below the 0 of an empty split."""
    q, k, v, keys, values = inputs(rng, tokens, (2, 1), 16, (2, 20), dtype)
    q[...], k[...], keys[...] = -8, 8, 8
    table = np.full((1, 40), -1, np.int32)
    table[0, [1, 2, 38]] = 1, 2, 0
    y, _, _ = check(put, (q, k, v, keys, values), 770, page_table=table)
    assert y.all()


@pytest.mark.parametrize("tokens", [1, 17])
def test_the_angle_at_position_200000_is_exact(put, rng, tokens):
    """transformers rounds position * frequency to float32, which costs it 2e-3 here."""
    arrays, table = inputs(rng, tokens, (2, 1), 128, (1, 1000)), np.zeros((1, 201), np.int32)
    check(put, arrays, 200_000, rope=rope(rng, 128), page_table=table, window=8)


@every_form
def test_an_activation_of_1e5_stays_finite(put, rng, tokens, dtype):
    arrays = inputs(rng, tokens, (2, 1), 16, (1, 30), dtype)
    for array in arrays[:3]:
        array[0, 0, 0, 5] = 1e5
    y, keys, _ = check(put, arrays, 4, scale=1)
    assert np.isfinite(y).all()
    assert keys[0, 4, 0, 5] == cast(65504 if dtype == "float16" else 1e5, dtype)


@pytest.mark.parametrize("tokens", [3, 20])
def test_without_outputs_it_only_stores(put, rng, tokens):
    arrays, turning = inputs(rng, tokens, (5, 5), 16, (1, 30), "float16"), rope(rng, 16)
    _, *stored = check(put, arrays, 4, rope=turning, outputs=False)
    for cache, expected in zip(stored, check(put, arrays, 4, rope=turning)[1:], strict=True):
        assert_same_bits(cache, expected)


@pytest.mark.parametrize(
    ("rows", "tokens", "cache"), [(0, 2, (1, 4)), (1, 0, (1, 4)), (1, 2, (1, 0))]
)
def test_empty_axes(put, rng, rows, tokens, cache):
    check(put, inputs(rng, tokens, (2, 1), 8, cache, rows=rows), 0)


def test_a_batch_without_tokens_gives_zeros(put, rng):
    arrays = inputs(rng, 3, (2, 1), 8, (1, 4))
    check(put, arrays, ints(), batch=Batch(offsets=[0]))
    check(put, arrays, 0, batch=Batch(lengths=[0], max_tokens=0))


def test_one_captured_step_serves_every_length(dev, rng):
    arrays, turning = inputs(rng, 1, (4, 1), 64, (1, 2100), "float16"), rope(rng, 64)
    placed, position = [dev.array(x) for x in arrays], dev.zeros(1, "int32")
    placed_rope = map_arrays(dev.array, turning)
    with dev.capture() as step:
        y = ops.attention(*placed, position, rope=placed_rope)
    for start in (0, 1, 64, 129, 2099):
        position.copy_from([start])
        step.replay()
        assert_close(y, reference.attention(*arrays, start, rope=turning), 1e-4)

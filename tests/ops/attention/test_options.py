"""What single architectures need: sinks, heads of 512, shared caches, rings and lists of blocks."""

import numpy as np
import pytest

from metalrt import Batch, ops, reference
from tests.ops.attention.support import check, every_form, inputs, ints, rope
from tests.support.arrays import Guarded, assert_close, assert_same_bits, get, normal
from tests.support.layouts import garbage


def test_a_sink_is_one_more_logit_with_no_value(put):
    q, k, v, keys, values = (np.zeros((1, 1, 1, 2), np.float32) for _ in range(5))
    v[...] = 8, 4
    y, _, _ = check(put, (q, k, v, keys, values), 0, sinks=np.log([3], dtype=np.float32), scale=9)
    np.testing.assert_allclose(y.ravel(), [2, 1], rtol=1e-6)


@every_form
@pytest.mark.parametrize("window", [None, 5])
def test_a_sink_counts_once_however_the_keys_are_split(put, rng, tokens, dtype, window):
    sinks = np.array([6, -np.inf, 200, 2], np.float32)
    check(put, inputs(rng, tokens, (4, 2), 64, (1, 330), dtype), 300, sinks=sinks, window=window)


@every_form
def test_heads_of_512_that_are_partly_turned(put, rng, tokens, dtype):
    """As in Gemma 4: pair i is elements i and i + 256, and v is the raw k, normed."""
    q, k, _, *caches = inputs(rng, tokens, (2, 1), 512, (1, 60), dtype)
    turning = rope(rng, 512, v_norm=True)
    turning.frequencies[64:] = 0
    _, keys, values = check(put, (q, k, k, *caches), 37, rope=turning)
    key, value = (x[0, 37, 0].astype(np.float32) for x in (keys, values))
    assert_close(value, k[0, 0, 0] / np.sqrt(np.mean(k[0, 0, 0] ** 2)), 4e-3)
    still = np.arange(512) % 256 >= 64
    assert_close(key[still], (value * turning.k_norm)[still], 8e-3)


@pytest.mark.parametrize(("dim", "turned"), [(259, 129), (384, 160)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_other_heads_over_256(put, rng, dim, turned, interleaved):
    arrays = inputs(rng, 2, (3, 1), dim, (1, 12), "float16")
    check(put, arrays, 9, rope=rope(rng, dim, turned, interleaved=interleaved))


@every_form
def test_without_k_and_v_the_caches_are_only_read(put, rng, tokens, dtype):
    arrays, turning = inputs(rng, tokens, (4, 2), 16, (1, 70), dtype), rope(rng, 16)
    y, *stored = check(put, arrays, 40, rope=turning, window=33)
    again, *_ = check(put, (arrays[0], None, None, *stored), 40, rope=turning, window=33)
    assert_close(again, y, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_window_may_wrap_round_a_ring_of_pages(put, rng, dtype):
    q, k, v, *whole = inputs(rng, 90, (2, 1), 16, (1, 90), dtype)
    expected = reference.attention(q, k, v, *whole, 0, window=13)
    ring = put(tuple(np.full((4, 8, 1, 16), np.nan, dtype) for _ in "kv"))
    table = put(np.arange(12, dtype=np.int32)[None] % 4)
    for start, end in np.lib.stride_tricks.sliding_window_view([0, 20, 40, 41, 46, 66, 67, 87], 2):
        new = put(tuple(x[:, start:end] for x in (q, k, v)))
        y = ops.attention(*new, *ring, int(start), page_table=table, window=13)
        assert_close(y, expected[:, start:end], 1e-5 if dtype == "float32" else 6e-3)


def test_a_token_sees_its_listed_blocks_and_its_unfinished_one(put):
    q, keys = np.zeros((1, 3, 1, 16), np.float32), np.zeros((1, 16, 1, 16), np.float32)
    values = np.eye(16, dtype=np.float32)[None, :, None]
    blocks = ints([[1, -1], [2, 0], [3, 1]])
    y, _, _ = check(put, (q, None, None, keys, values), 10, blocks=blocks, block_size=4)
    seen = [np.flatnonzero(row).tolist() for row in y[0, :, 0]]
    assert seen == [[4, 5, 6, 7, 8, 9, 10], [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12]]


@every_form
@pytest.mark.parametrize(("size", "listed"), [(4, 40), (1, 9), (3, 0)])
def test_lists_of_blocks_in_a_packed_batch(put, rng, tokens, dtype, size, listed):
    arrays = inputs(rng, tokens + 2, (6, 1), 16, (24, 16), dtype)
    table = rng.permutation(24).astype(np.int32).reshape(2, 12)
    blocks = np.stack([rng.permutation(48)[:listed] - 1 for _ in range(tokens + 2)])[None]
    batch = Batch(offsets=[0, tokens, tokens + 2], slots=[1, 0])
    options = {"blocks": blocks.astype(np.int32), "block_size": size, "page_table": table}
    check(put, arrays, [170, 2], rope=rope(rng, 16), batch=batch, **options)


@every_form
def test_listing_every_block_is_dense_attention(put, rng, tokens, dtype):
    arrays = inputs(rng, tokens, (5, 1), 16, (1, 64), dtype)
    blocks = np.broadcast_to(np.arange(16, dtype=np.int32), (1, tokens, 16))
    y, _, _ = check(put, arrays, 30, blocks=blocks, block_size=4)
    assert_close(y, reference.attention(*arrays, 30), 6e-3)


@pytest.mark.parametrize(("tokens", "dtype"), [(1, "float32"), (3, "float16")])
def test_keys_that_are_not_listed_are_not_read(put, rng, tokens, dtype):
    arrays = inputs(rng, tokens, (5, 1), 16, (1, 90), dtype)
    options = {"blocks": np.tile(ints(7, 2), (1, tokens, 1)), "block_size": 4}
    clean, _, _ = check(put, arrays, 80, **options)
    for cache in arrays[3:]:
        cache[:, :8] = cache[:, 12:28] = cache[:, 32:80] = np.nan
    assert_same_bits(ops.attention(*put(arrays), 80, **put(options)), clean)
    options["blocks"] = garbage(rng, (1, tokens, 20))
    check(put, inputs(rng, tokens, (5, 1), 16, (1, 90), dtype), 80, **options)


def test_many_ragged_prompts_in_one_call(put, rng):
    """On a GPU their rows are enough to need no splits, so one kernel also sinks and gates."""
    offsets = np.cumsum([2, *rng.integers(0, 4, 69), 21], dtype=np.int32)
    arrays = inputs(rng, offsets[-1] + 3, (3, 1), 64, (70, 30), "float16")
    slots = np.where(np.arange(70) == 40, -1, rng.permutation(70)).astype(np.int32)
    options = {"gate": normal(rng, arrays[0].shape), "sinks": normal(rng, 3)}
    start = rng.integers(0, 9, 70, np.int32)
    y, _, _ = check(put, arrays, start, batch=Batch(offsets=offsets, slots=slots), **options)
    assert not get(y)[0, [0, 1, -3, -2, -1]].any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_scores_that_keep_rising(put, rng, dtype):
    """The matrix kernel moves a row's top only when a score leaves it far behind."""
    q, k, v, keys, values = inputs(rng, 3, (2, 1), 16, (1, 4000), dtype)
    q[...], k[...], keys[...] = 0, 0, 0
    q[..., 0], keys[0, :, 0, 0] = (1, -1), np.arange(4000) // 16
    check(put, (q, k, v, keys, values), 3997, scale=0.125 * np.log(2))


@every_form
@pytest.mark.parametrize(("start", "first"), [(0, 1), (70, 1), (70, 66)])
def test_no_later_row_sees_the_keys_before_the_first(put, rng, tokens, dtype, start, first):
    arrays = inputs(rng, tokens, (2, 1), 16, (1, 170), dtype)
    check(put, arrays, start, first_key=first)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize(("tokens", "kv_heads"), [(3, 1), (40, 1), (141, 1), (300, 8)])
def test_each_tiling_of_a_gpu_with_tensor_cores(cuda, rng, dim, tokens, kv_heads):
    """The last shape needs no splits."""
    put, heads = Guarded(cuda), 8 * kv_heads
    arrays = inputs(rng, tokens, (heads, kv_heads), dim, (7, 64), "float16")
    options = {"gate": normal(rng, arrays[0].shape), "sinks": normal(rng, heads), "window": 150}
    table = ints([4, 0, -1, 2, 6, 1, 3])
    check(put, arrays, 101, rope=rope(rng, dim), page_table=table, **options)
    put.check()


@pytest.mark.parametrize("sequences", [1, 300])
def test_a_steps_own_key_is_added_whether_or_not_a_split_is_idle(put, rng, sequences):
    arrays = inputs(rng, 1, (2, 1), 64, (3, 140), "float16", rows=sequences)
    slots = np.arange(sequences, dtype=np.int32)  # those from 3 on are padding
    check(put, arrays, 130, rope=rope(rng, 64), batch=Batch(slots=slots))


@pytest.mark.parametrize("heads", [2, 6])
def test_a_packed_batch_of_steps(put, rng, heads):
    arrays = inputs(rng, 6, (heads, 1), 64, (4, 140), "float16")
    check(put, arrays, [130, 3, 9, 0], rope=rope(rng, 64), batch=Batch(offsets=[1, 2, 2, 3, 4]))

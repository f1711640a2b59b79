import numpy as np
import pytest

import metalrt
from metalrt import ops, reference
from metalrt._plan.plan import Target
from metalrt.ops._indexer import plan as planning
from tests.metal import standin
from tests.support.arrays import FLOATS, assert_close, assert_same_bits, cast, get, normal
from tests.support.layouts import garbage, relaid
from tests.support.plans import packed, plan_of, scratch_bytes

INF, NAN = np.inf, np.nan


def shapes(batch, queries, length, heads, dim):
    return (batch, queries, heads, dim), (batch, length, dim), (batch, queries, heads)


def drawn(rng, *sizes, dtype="float32"):
    return tuple(normal(rng, shape, dtype) for shape in shapes(*sizes))


def whole(rng, *sizes, dtype="bfloat16"):
    """Small integers, whose scores are exact in float32 and often tied."""
    return tuple(cast(rng.integers(-3, 4, shape), dtype) for shape in shapes(*sizes))


def check(put, args, k=20, offset=0, **options):
    """Both ops against the reference, exactly."""
    scores = reference.indexer_scores(*args, **options)
    placed, placed_options = put(args), put(options)
    result = ops.indexer_scores(*placed, **placed_options, out=put.poisoned(scores.shape))
    np.testing.assert_array_equal(get(result), scores)

    expected = reference.indexer_topk(*args, k=k, offset=offset, **options)
    out = put(np.full(expected.shape, -7, np.int32))
    ops.indexer_topk(*placed, k=k, offset=offset, **placed_options, out=out)
    np.testing.assert_array_equal(get(out), expected)
    return scores, expected


def test_a_worked_example(put):
    q = np.array([[[[1, 0], [0, 1]]]], np.float32)
    keys = np.array([[[1, 2], [3, -1], [-1, -1], [0, 1]]], np.float32)
    scores, indices = check(put, (q, keys, np.array([[[2, -1]]], np.float32)), k=5, offset=10)
    assert scores.tolist() == [[[0, 6, 0, -1]]]
    assert indices.tolist() == [[[11, 10, 12, 13, -1]]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_scores_have_float32_accuracy(put, rng, dtype):
    args = drawn(rng, 1, 2, 300, 64, 128, dtype=dtype)
    assert_close(ops.indexer_scores(*put(args)), reference.indexer_scores(*args), 1e-5)


@pytest.mark.parametrize(("heads", "k", "ratio"), [(64, 512, 4), (64, 2048, 1), (32, 2048, 1)])
def test_real_shapes(put, rng, heads, k, ratio):
    args = put(drawn(rng, 1, 1, 2600, heads, 128, dtype="bfloat16"))
    causal = {"start_pos": 2500 * ratio, "ratio": ratio}
    scores = get(ops.indexer_scores(*args, **causal))
    assert_close(scores, reference.indexer_scores(*get(args), **causal), 1e-5)
    indices = get(ops.indexer_topk(*args, k=k, **causal))
    np.testing.assert_array_equal(indices, reference.topk(scores, k)[1])


@pytest.mark.parametrize(
    ("heads", "dim"), [(1, 1), (17, 24), (65, 128), (130, 32), (33, 127), (18, 256), (3, 257)]
)
def test_awkward_heads(put, rng, heads, dim):
    check(put, whole(rng, 1, 2, 133, heads, dim))


@pytest.mark.parametrize(("ratio", "start_pos"), [(1, 0), (4, 0), (4, 1021), (3, [50, 2**31 - 1])])
def test_the_causal_rule(put, rng, ratio, start_pos):
    scores, _ = check(put, whole(rng, 2, 9, 270, 3, 16), start_pos=start_pos, ratio=ratio)
    starts = np.broadcast_to(start_pos, 2)[:, None]
    expected = np.minimum(270, (starts + np.arange(9) + 1) // ratio)
    np.testing.assert_array_equal(np.isfinite(scores).sum(-1), expected)


@pytest.mark.parametrize(("heads", "dim"), [(33, 128), (18, 21), (34, 160)])
def test_simd_groups_that_hold_more_keys(put, rng, monkeypatch, heads, dim):
    """Tensor cores take these shapes of the kernel, which no Apple GPU does."""
    monkeypatch.setattr(Target, "tensor_cores", True)
    q, keys, weights = whole(rng, 2, 3, 301, heads, dim)
    check(put, (q, keys, weights))
    table = np.array([[6, 0, 99, 3, 1, 2, 13], [5, 4, 7, -1, 8, 9, 10]], np.int32)
    check(put, (q, keys.reshape(14, 43, dim), weights), page_table=table, start_pos=[40, 255])


def test_a_long_cache_is_scored_and_selected_in_parts(put, rng):
    check(put, whole(rng, 1, 1, 70_000, 2, 8), k=100, start_pos=41_000)


@pytest.mark.parametrize("dtype", FLOATS)
def test_keys_that_are_not_finite(put, dtype):
    q = cast([[[[1, 1], [1, 2]]]], dtype)
    keys = cast([[[1, 1], [NAN, 1], [INF, 1], [-INF, 1], [INF, -INF], [2, 1]]], dtype)
    scores, indices = check(put, (q, keys, cast([[[1, 0]]], dtype)), k=4)
    assert scores.tolist() == [[[2, -INF, -INF, 0, -INF, 3]]]  # max(0, -inf) is an ordinary 0
    assert indices.tolist() == [[[5, 0, 3, -1]]]


def test_a_bad_query_drops_its_own_keys_only(put, rng):
    q, keys, weights = whole(rng, 1, 4, 30, 5, 16)
    q[0, 0, 4, 3], weights[0, 1, 2], weights[0, 2, 0] = NAN, NAN, -INF
    _, indices = check(put, (q, keys, weights))
    assert (indices[0, :3] == -1).all() and (indices[0, 3] >= 0).all()


def test_a_score_that_overflows_is_dropped(put):
    q, keys = cast([[[[2.0**60]]]], "float32"), cast([[[2.0**60], [2.0**-60]]], "float32")
    _, indices = check(put, (q, keys, cast([[[-(2.0**20)]]], "float32")), k=2)
    assert indices.tolist() == [[[1, -1]]]


@pytest.mark.parametrize("page_size", [1, 7, 64])
def test_paged_keys_give_the_bits_of_contiguous_ones(put, rng, page_size):
    pages = 200 // page_size
    q, keys, weights = drawn(rng, 2, 2, pages * page_size, 5, 32, dtype="bfloat16")
    table = rng.permutation(2 * pages).reshape(2, pages).astype(np.int32)
    pool = np.empty((2 * pages, page_size, 32), keys.dtype)
    pool[table.ravel()] = keys.reshape(pool.shape)
    paged = ops.indexer_scores(*put((q, pool, weights)), page_table=put(table))
    assert_same_bits(paged, ops.indexer_scores(*put((q, keys, weights))))


def test_a_page_out_of_range_hides_its_keys(put, rng):
    q, pool, weights = whole(rng, 1, 1, 12, 4, 16)
    scores, _ = check(put, (q, pool.reshape(3, 4, 16), weights), page_table=[[2, -1, 3, 0]])
    assert np.isfinite(scores[0, 0]).tolist() == [True] * 4 + [False] * 8 + [True] * 4
    _, indices = check(put, (q, pool[:0], weights), page_table=[[0, 1]])
    assert (indices == -1).all()


def test_writes_beside_a_window(put, rng):
    args = whole(rng, 2, 3, 90, 4, 16)
    wide = put(np.full((2, 3, 128 + 64), 5, np.int32))
    ops.indexer_topk(*put(args), k=64, offset=128, start_pos=40, out=wide[..., 128:])
    expected = reference.indexer_topk(*args, k=64, offset=128, start_pos=40)
    np.testing.assert_array_equal(get(wide)[..., 128:], expected)
    assert (get(wide)[..., :128] == 5).all()


@pytest.mark.parametrize("empty", range(5), ids=["B", "Q", "N", "H", "D"])
def test_an_empty_axis(put, rng, empty):
    sizes = [2, 2, 5, 3, 8]
    sizes[empty] = 0
    check(put, whole(rng, *sizes), start_pos=2)


def test_one_graph_serves_a_growing_cache(dev, rng):
    args = whole(rng, 1, 1, 600, 4, 16)
    placed, start = [dev.array(x) for x in args], dev.zeros((1,), "int32")
    with dev.capture() as step:
        indices = ops.indexer_topk(*placed, k=16, start_pos=start, ratio=4)
    for position in (2399, 0, 30, 1100):
        start.copy_from(np.array([position], np.int32))
        step.replay()
        expected = reference.indexer_topk(*args, k=16, start_pos=position, ratio=4)
        np.testing.assert_array_equal(get(indices), expected)


@pytest.mark.parametrize(("rows", "length"), [(2, 61), (11, 62)])
def test_tiles_of_queries_and_of_sequences_share_scratch(put, rng, monkeypatch, rows, length):
    monkeypatch.setattr(planning, "_SCORE_BYTES", rows * 64 * 4)
    check(put, whole(rng, 3, 5, length, 3, 16), start_pos=np.array([0, 30, 58], np.int32))


@pytest.mark.parametrize("kind", ["metal", "cuda"])
@pytest.mark.parametrize(("batch", "length"), [(1, 65536), (4, 65536), (1, 2**20)])
def test_gpu_scratch_is_bounded(kind, batch, length):
    arrays = (packed(*shape) for shape in shapes(batch, 2048, length, 64, 128))
    plan = plan_of(Target(kind, 132, True), ops.indexer_topk, *arrays, k=2048)
    assert 0 < scratch_bytes(plan) < 256 << 20


def test_cpu_scratch_is_bounded_over_many_tiles(rng):
    dev = metalrt.Device("cpu")
    q, keys, weights = whole(rng, 1, 2048, 65536, 64, 128, dtype="float32")
    indices = get(ops.indexer_topk(*map(dev.wrap, (q, keys, weights)), start_pos=0, ratio=4))
    assert 0 < dev.counters.live_bytes < 256 << 20
    expected = reference.indexer_topk(
        q[:, -3:], keys[:, :512], weights[:, -3:], start_pos=2045, ratio=4
    )
    np.testing.assert_array_equal(indices[:, -3:], expected)


@pytest.mark.standin
def test_a_gpu_without_matrix_units(rng):
    args = whole(rng, 1, 2, 40, 20, 32)
    with standin.playing(family=5):
        dev = metalrt.Device("metal")
        indices = get(ops.indexer_topk(*map(dev.array, args), k=8))
    np.testing.assert_array_equal(indices, reference.indexer_topk(*args, k=8))


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_layout_and_garbage(put, seed):
    rng = np.random.default_rng(seed)
    batch, queries, pages, page_size, heads, dim = map(int, rng.integers(1, [4, 11, 7, 50, 20, 33]))
    q, keys, weights = whole(rng, batch, queries, pages * page_size, heads, dim, dtype="float32")
    keys[rng.random(keys.shape) < 0.002] = rng.choice([NAN, INF, -INF])
    options = {"ratio": int(rng.integers(1, 5))}
    if seed % 2:
        keys = keys.reshape(-1, page_size, dim)
        options["page_table"] = relaid(rng, garbage(rng, (batch, pages + 3)))
    if seed % 3:
        options["start_pos"] = relaid(rng, garbage(rng, (batch,)))
    dtypes = rng.choice(FLOATS, 3) if seed % 5 == 0 else ("bfloat16", "bfloat16", FLOATS[seed % 3])
    args = tuple(
        relaid(rng, cast(x, str(d))) for x, d in zip((q, keys, weights), dtypes, strict=True)
    )

    for name, more in (("indexer_scores", {}), ("indexer_topk", {"k": 1 + seed, "offset": seed})):
        expected = getattr(reference, name)(*args, **options, **more)
        blank = np.full(expected.shape, -7.5).astype(np.int32 if more else np.float32)
        out = put(relaid(rng, blank, written=True))
        getattr(ops, name)(*put(args), **put(options), **more, out=out)
        np.testing.assert_array_equal(get(out), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 2049}, ValueError, "k must be in 0..2048"),
        ({"ratio": 0}, ValueError, "ratio must be in 1.."),
        ({"offset": -1}, ValueError, "offset must be in 0.."),
        ({"offset": 2**31 - 3}, ValueError, "offset must be in 0.."),
        ({"start_pos": -1}, ValueError, "start_pos must be in 0.."),
        ({"start_pos": [1, 2, 3]}, ValueError, r"start_pos must be a number or have shape \[2\]"),
        ({"q": np.zeros((2, 4, 8), np.float32)}, ValueError, "q must have shape"),
        ({"keys": np.zeros((2, 5, 9), np.float32)}, ValueError, "keys must .* D = 8"),
        ({"keys": np.zeros((1, 5, 8), np.float32)}, ValueError, "keys must .* B = 2"),
        ({"keys": np.zeros((2, 5, 8), np.int32)}, TypeError, "keys must be float32"),
        ({"weights": np.zeros((2, 3, 5), np.float32)}, ValueError, "weights must .* H = 4"),
        ({"page_table": [[0]]}, ValueError, "page_table must .* B = 2"),
        ({"page_table": np.broadcast_to(np.int32(0), (2, 2**30))}, ValueError, "keys must number"),
    ],
)
def test_refusals(rng, changes, error, message):
    arguments = dict(zip(("q", "keys", "weights"), drawn(rng, 2, 3, 5, 4, 8), strict=True))
    with pytest.raises(error, match=f"indexer_topk: {message}"):
        ops.indexer_topk(**arguments | changes)

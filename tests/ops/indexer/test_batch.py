import numpy as np
import pytest

import metalrt
from metalrt import Batch, ops, reference
from metalrt._plan.plan import Target
from metalrt.models._context import BareCaches, Paged
from metalrt.ops._indexer import plan as planning
from tests.ops.indexer.test_indexer import check, whole
from tests.support.arrays import Guarded, cast, get
from tests.support.layouts import garbage
from tests.support.plans import packed, plan_of


def ints(*values):
    return np.array(values, np.int32)


def test_each_sequence_of_a_packed_batch_is_as_if_alone(put, rng):
    (q, _, weights), keys = whole(rng, 1, 45, 0, 4, 32), whole(rng, 9, 0, 16, 0, 32)[1]
    table, offsets = rng.permutation(9).astype(np.int32).reshape(3, 3), [1, 2, 2, 5, 41, 44]
    slots, starts = ints(2, 0, -1, 1, 0), ints(150, 0, 9, 60, 2)
    options = {"page_table": table, "batch": Batch(offsets=offsets, slots=slots), "ratio": 4}
    _, indices = check(put, (q, keys, weights), start_pos=starts, **options)
    for n in (0, 3, 4):
        own = slice(offsets[n], offsets[n + 1])
        options = {"start_pos": starts[n], "page_table": table[[slots[n]]], "ratio": 4, "k": 20}
        alone = reference.indexer_topk(q[:, own], keys, weights[:, own], **options)
        np.testing.assert_array_equal(indices[:, own], alone)
    assert (indices[0, [0, 2, 3, 4, 44]] == -1).all()


@pytest.mark.parametrize("start_pos", [None, 7, ints(30, -1, 2, 5)])
def test_rows_with_lengths_and_slots(put, rng, start_pos):
    (q, _, weights), keys = whole(rng, 4, 3, 0, 2, 32), whole(rng, 2, 0, 40, 0, 32)[1]
    batch = Batch(lengths=ints(3, 3, 1, 2), slots=ints(1, 0, 1, 5))
    scores, _ = check(put, (q, keys, weights), start_pos=start_pos, ratio=3, batch=batch)
    assert np.isfinite(scores[0, :, :2]).all()
    assert np.isinf(scores[3]).all()


@pytest.mark.parametrize("seed", range(4))
def test_garbage_follows_the_rule_of_batches(put, seed):
    rng = np.random.default_rng(seed)
    (q, _, weights), keys = whole(rng, 1, 12, 0, 2, 32), whole(rng, 12, 0, 5, 0, 32)[1]
    batch = Batch(offsets=garbage(rng, 7), lengths=garbage(rng, 6), slots=garbage(rng, 6))
    options = {"start_pos": garbage(rng, 6), "page_table": garbage(rng, (12, 4)), "batch": batch}
    check(put, (q, keys, weights), **options)
    check(put, (q, keys, weights), start_pos=ints(), batch=Batch(offsets=[0]))


def test_a_sequence_may_span_tiles_of_queries(gpu, rng, monkeypatch):
    monkeypatch.setattr(planning, "_SCORE_BYTES", 3 * 4 * 64)
    put = Guarded(gpu)
    (q, _, weights), keys = whole(rng, 1, 11, 0, 2, 32), whole(rng, 2, 0, 41, 0, 32)[1]
    check(put, (q, keys, weights), start_pos=ints(20, 3), batch=Batch(offsets=[0, 4, 11]))
    put.check()


@pytest.mark.parametrize(("q_type", "key_type"), [("float32", "float16"), ("bfloat16", "bfloat16")])
def test_keys_of_256(put, rng, q_type, key_type):
    q, keys, weights = whole(rng, 1, 3, 70, 4, 256, dtype=q_type)
    check(put, (q, cast(keys, key_type), weights), start_pos=200, ratio=4)


@pytest.mark.parametrize(("q_type", "key_type"), [("float32", "float16"), ("bfloat16", "bfloat16")])
def test_keys_of_256_take_the_matrix_kernel(q_type, key_type):
    layouts = (
        packed(1, 3, 4, 256, dtype=q_type),
        packed(1, 70, 256, dtype=key_type),
        packed(1, 3, 4),
    )
    (scores,) = plan_of(Target("metal", 10, True), ops.indexer_scores, *layouts).dispatches
    assert scores.kernel.name == "indexer_scores"


def test_a_layer_selects_through_its_context(rng):
    dev, cache = metalrt.device("cpu"), Paged((8,), "float32")
    q, keys, weights = whole(rng, 2, 3, 32, 4, 32, dtype="float32")
    caches = BareCaches(dev, [cache], 128, sequences=2)
    caches.arrays[cache].copy_from(keys.reshape(4, 64, 8))
    chosen = caches.at(100, 6).select(dev.array(q), cache, dev.array(weights), k=5, ratio=4)
    expected = reference.indexer_topk(q, keys, weights, k=5, start_pos=[100, 6], ratio=4)
    np.testing.assert_array_equal(get(chosen), expected)

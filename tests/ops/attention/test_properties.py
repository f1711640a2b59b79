import itertools
import math
import os
from unittest import mock

import numpy as np
import pytest

import metalrt
from metalrt import Batch, ops
from metalrt._cases import map_arrays
from metalrt._plan.plan import Target
from tests.ops.attention.support import check, inputs, rope
from tests.support.arrays import assert_same_bits, normal
from tests.support.instruction_sets import SETS
from tests.support.layouts import garbage, relaid
from tests.support.plans import packed, plan_of, scratch_bytes

TARGETS = [Target("metal", 40, True), Target("metal", 8, False), Target("cuda", 132, True)]


def relaid_cache(rng, cache):
    """Caches are never copied, so they stay aligned, with a unit stride in a last axis."""
    while True:
        view = relaid(rng, cache, written=True)
        if view.flags.aligned and view.itemsize in view.strides[2:]:
            return view


@pytest.mark.parametrize("seed", range(8))
def test_any_layouts(put, seed):
    rng = np.random.default_rng(seed)
    tokens, dtype = [1, 18][seed % 2], ["float32", "bfloat16"][seed // 2 % 2]
    *new, keys, values = inputs(rng, tokens, (4, 2), 16, (6, 9), dtype, rows=2)
    table = rng.permutation(6).reshape(2, 3).astype(np.int32)
    others = {"rope": rope(rng, 16), "gate": normal(rng, new[0].shape), "page_table": table}
    new, start, others = map_arrays(
        lambda x: relaid(rng, x), (tuple(new), np.array([8, 2], np.int32), others)
    )
    check(put, (*new, relaid_cache(rng, keys), relaid_cache(rng, values)), start, **others)


@pytest.mark.parametrize("seed", range(12))
def test_garbage_indices_stay_in_bounds(put, seed):
    rng = np.random.default_rng(seed)
    tokens, packs = [1, 4, 20][seed % 3], seed % 2
    arrays = inputs(rng, tokens, (2, 1), 8, (12, 5), "float16", rows=1 if packs else 6)
    offsets = garbage(rng, 7) if packs else None
    batch = Batch(offsets=offsets, lengths=garbage(rng, 6), slots=garbage(rng, 6))
    options = {"page_table": garbage(rng, (12, 8)), "batch": batch, "causal": seed < 6}
    y = ops.attention(*put((*arrays, garbage(rng, 6))), **put(options))
    assert np.isfinite(np.array(y)).all()


def model_plan(target, tokens, sequences=1, pages=512, heads=(24, 4)):
    q, k = (packed(sequences, tokens, n, 256, dtype="float32") for n in heads)
    cache, ints = packed(pages, 64, heads[1], 256), np.zeros(sequences, np.int32)
    table, batch = packed(sequences, pages, dtype="int32"), Batch(slots=ints, lengths=ints)
    turning = ops.Rope(packed(32, dtype="float32"), q_norm=packed(256), k_norm=packed(256))
    options = {"page_table": table, "batch": batch, "rope": turning, "gate": q}
    return plan_of(target, ops.attention, q, k, k, cache, cache, ints, **options)


def names(plan):
    return [dispatch.kernel.name.removeprefix("attention_") for dispatch in plan.dispatches]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_long_cache_is_split_and_scratch_is_no_more_than_the_result(target):
    assert model_plan(target, 1).dispatches[-2].groups[2] > 1
    for tokens in (1, 512, 32768):
        result = tokens * 24 * 256 * 4
        assert scratch_bytes(model_plan(target, tokens, pages=4096)) < 1.01 * result + (16 << 20)


@pytest.mark.parametrize("heads", [(24, 4), (16, 2)])
def test_without_tensor_cores_a_token_takes_the_vector_kernel_in_many_splits(heads):
    plan = model_plan(TARGETS[0], 1, heads=heads)
    assert names(plan) == ["vector", "finish"]
    assert math.prod(plan.dispatches[0].groups) * 4 > 2000  # SIMD groups


@pytest.mark.parametrize("target", TARGETS[::2], ids=str)
def test_a_long_chunk_needs_no_merge(target):
    assert names(model_plan(target, 2048)) == ["prepare", "tiles"]


def test_the_grid_of_a_packed_batch_follows_its_tokens():
    q, cache = packed(1, 1536, 32, 128, dtype="float32"), packed(32, 2048, 32, 128)
    batch = Batch(offsets=np.arange(0, 1537, 48, dtype=np.int32))
    plan = plan_of(TARGETS[2], ops.attention, q, q, q, cache, cache, 0, batch=batch)
    assert plan.dispatches[1].groups[0] <= 1536 // 16 + 32


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize(("dim", "dtype", "window"), [(64, "float16", None), (40, "float32", 150)])
def test_on_the_cpu_a_rows_bits_are_its_own(isa, rng, dim, dtype, window):
    arrays, turning = inputs(rng, 40, (6, 1), dim, (3, 420), dtype, rows=3), rope(rng, dim)
    starts, lengths = [250, 371, 3], [16, 40, 1]

    def run(threads, *calls):
        """Each call is a slice of the rows and one of the tokens, and a Batch."""
        with mock.patch.dict(os.environ, METALRT_ISA=isa, METALRT_NUM_THREADS=str(threads)):
            dev = metalrt.Device("cpu")
        (q, k, v, *caches), placed_rope = map_arrays(dev.array, (arrays, turning))
        y = dev.zeros(q.shape)
        for rows, tokens, batch in calls:
            positions = [start + (tokens.start or 0) for start in starts[rows]]
            options = {"rope": placed_rope, "window": window, "batch": batch}
            new = [x[rows, tokens] for x in (q, k, v)]
            ops.attention(*new, *caches, positions, **options, out=y[rows, tokens])
        return y

    steps = [(slice(0, 1), slice(i, i + 1), None) for i in range(16)]
    alone = [(slice(n, n + 1), slice(lengths[n]), Batch(slots=[n])) for n in (1, 2)]
    expected = run(1, *steps, *alone)
    for threads in (1, 2, 7):
        assert_same_bits(run(threads, (slice(3), slice(40), Batch(lengths=lengths))), expected)


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("sight", ["all", "window", "blocks"])
def test_on_the_cpu_chunked_calls_give_the_same_bits_however_they_are_cut(isa, rng, sight):
    with mock.patch.dict(os.environ, METALRT_ISA=isa):
        dev = metalrt.Device("cpu")
    arrays = inputs(rng, 230, (6, 2), 40, (1, 300), "float16")
    lists = rng.integers(-1, 60, (1, 230, 45), np.int32)
    options = {"rope": rope(rng, 40), "sinks": normal(rng, 6), "method": "chunked", "block_size": 4}
    options = map_arrays(dev.array, options | {"window": 75 if sight == "window" else None})

    def run(*cuts):
        q, k, v, *caches, blocks = map_arrays(dev.array, (*arrays, lists))
        y = dev.zeros(q.shape)
        for first, end in itertools.pairwise((0, *cuts, 230)):
            *new, own, out = (x[:, first:end] for x in (q, k, v, blocks, y))
            own = own if sight == "blocks" else None
            ops.attention(*new, *caches, 53 + first, blocks=own, **options, out=out)
        return np.array(y)

    expected = run()
    for cuts in ((11, 75), (1, 2, 19, 100, 101, 229), range(1, 230)):
        assert_same_bits(run(*cuts), expected)

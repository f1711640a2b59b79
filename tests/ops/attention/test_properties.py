import os
from unittest import mock

import numpy as np
import pytest

import metalrt
from metalrt import Batch, ops
from metalrt._cases import map_arrays
from metalrt._plan.plan import Target
from metalrt.ops._attention import gpu as planning
from tests.ops.attention.support import check, inputs, rope
from tests.support.arrays import Guarded, assert_same_bits, normal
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


@pytest.mark.parametrize("offsets", [None, [1, 30, 33, 50]])
def test_a_long_chunk_goes_in_passes(gpu, rng, monkeypatch, offsets):
    monkeypatch.setattr(planning, "_PASS_BYTES", 0)
    put, batch = Guarded(gpu), Batch(offsets=offsets) if offsets else Batch(lengths=[37])
    before = gpu.counters.dispatches
    arrays = inputs(rng, 53, (3, 1), 8, (3, 61), "float16")
    check(put, arrays, 5, batch=batch, causal=False, window=21)
    assert gpu.counters.dispatches - before >= 9
    put.check()


def model_plan(target, tokens, sequences=1, pages=512):
    q, k = (packed(sequences, tokens, heads, 256, dtype="float32") for heads in (24, 4))
    cache, ints = packed(pages, 64, 4, 256), np.zeros(sequences, np.int32)
    table, batch = packed(sequences, pages, dtype="int32"), Batch(slots=ints, lengths=ints)
    turning = ops.Rope(packed(32, dtype="float32"), q_norm=packed(256), k_norm=packed(256))
    options = {"page_table": table, "batch": batch, "rope": turning, "gate": q}
    return plan_of(target, ops.attention, q, k, k, cache, cache, ints, **options)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_a_step_takes_two_dispatches_and_scratch_is_bounded(target):
    for tokens, sequences in ((1, 1), (16, 1), (16, 32)):
        assert len(model_plan(target, tokens, sequences).dispatches) == 2
    assert model_plan(target, 1).dispatches[0].groups[2] > 1  # the splits of a long cache
    for tokens in (1, 512, 32768):
        assert scratch_bytes(model_plan(target, tokens, pages=4096)) < 33 << 20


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

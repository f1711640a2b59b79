"""A GPU's scratch and dispatches grow no faster than the work. Plans alone show it."""

import pytest

from metalrt import ops
from metalrt._plan.plan import Target
from tests.support.plans import packed, plan_of, scratch_bytes


def _layer(times):
    weights = ops.GDNWeights(packed(8192, 4), packed(32), packed(32), packed(128))
    inputs = (packed(1, 2048 * times, *rest) for rest in ((8192,), (32, 128), (32,), (32,)))
    states = packed(1, 8192, 4), packed(1, 32, 128, 128, dtype="float32")
    return ops.gdn_layer, *inputs, weights, *states


def _topk(times):
    return ops.topk, packed(7, 248320 * times), 16


def _indexer(times):
    return (
        ops.indexer_topk,
        packed(1, 64, 64, 128),
        packed(1, 32768 * times, 128),
        packed(1, 64, 64),
    )


def _selector(times):
    blocks, codebook = (packed(times, 8, 248320), packed(times, 8, 256)), packed(248320, 256)
    return ops.dflash2_select, *blocks, codebook, codebook, [0] * times


@pytest.mark.parametrize("call", [_layer, _topk, _indexer, _selector])
@pytest.mark.parametrize("target", [Target("metal", 32, True), Target("cuda", 132, True)])
def test_ten_times_the_work_costs_at_most_ten_times_as_much(call, target):
    small, large = (plan_of(target, *call(times)) for times in (1, 10))
    assert 0 < scratch_bytes(large) <= 10 * scratch_bytes(small)
    assert len(large.dispatches) <= 10 * len(small.dispatches)

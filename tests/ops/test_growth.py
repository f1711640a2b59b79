"""A GPU's scratch and dispatches grow no faster than the work. Plans alone show it."""

import numpy as np
import pytest

from metalrt import ops
from metalrt._plan.host import Host
from metalrt._plan.plan import Target


class _Planning(Host):
    """Its arrays are only shapes."""

    def __init__(self, target):
        self.target, self.end = target, 0

    def empty(self, shape, dtype="bfloat16"):
        self.end += 1 << 44
        return type(
            "Array", (), {"_metalrt_host": self, "layout": (self.end, shape, None, dtype)}
        )()

    def describe(self, array):
        return array.layout

    def upload(self, values):
        return self.empty(values.shape, values.dtype.name)

    def launch(self, plan, arrays):
        scratch = sum(array.size * array.itemsize for array in plan.scratch)
        self.cost = np.array([scratch, len(plan.dispatches)])


def _layer(new, times):
    tokens = (1, 2048 * times)
    weights = ops.GDNWeights(new((8192, 4)), new((32,)), new((32,)), new((128,)))
    inputs = (new((*tokens, *rest)) for rest in ((8192,), (32, 128), (32,), (32,)))
    ops.gdn_layer(*inputs, weights, new((1, 8192, 4)), new((1, 32, 128, 128), "float32"))


def _topk(new, times):
    ops.topk(new((7, 248320 * times)), 16)


def _indexer(new, times):
    ops.indexer_topk(new((1, 64, 64, 128)), new((1, 32768 * times, 128)), new((1, 64, 64)))


def _selector(new, times):
    codebooks = new((248320, 256)), new((248320, 256))
    ops.dflash2_select(new((times, 8, 248320)), new((times, 8, 256)), *codebooks, [0] * times)


@pytest.mark.parametrize("call", [_layer, _topk, _indexer, _selector])
@pytest.mark.parametrize(
    "target", [Target("metal", 32, True, True), Target("cuda", 132, True, True)]
)
def test_ten_times_the_work_costs_at_most_ten_times_as_much(call, target):
    host, costs = _Planning(target), []
    for times in (1, 10):
        call(host.empty, times)
        costs.append(host.cost)
    assert (costs[1] <= 10 * costs[0]).all(), costs

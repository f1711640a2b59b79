"""What long calls and models' calls plan on each GPU."""

import numpy as np
import pytest

from metalrt import Batch, ops
from metalrt._plan.plan import Target
from metalrt.ops._gdn import passes
from metalrt.ops._gdn.chunked import pays_from
from metalrt.ops._gdn.kernels import DeltaRuleParams
from tests.ops.gdn.support import Problem
from tests.support.arrays import Guarded, assert_same_bits
from tests.support.plans import packed, plan_of, scratch_bytes

METAL, CUDA = Target("metal", 40, True), Target("cuda", 132, True)


def layer_plan(target, tokens, dtype="float32", **options):
    """Qwen3.5-4B's layer, on views of one projection."""
    joined = packed(1, tokens, 8192 + 4096 + 64, dtype=dtype)
    z, a, b = (joined.narrow(2, *part) for part in ((8192, 4096), (12288, 32), (12320, 32)))
    conv, gates, norm = (packed(*shape, dtype=dtype) for shape in ((8192, 4), (32,), (128,)))
    states = packed(3, 8192, 4, dtype=dtype), packed(3, 32, 128, 128, dtype="float32")
    inputs = joined.narrow(2, 0, 8192), z.split(2, 32, 128), a, b
    weights = ops.GDNWeights(conv, gates, gates, norm)
    return plan_of(target, ops.gdn_layer, *inputs, weights, *states, **options)


@pytest.mark.parametrize("target", [METAL, CUDA], ids=str)
def test_a_models_decode_step_takes_the_usual_kernels(target):
    ints = np.zeros(1, np.int32)
    plan = layer_plan(target, 1, batch=Batch(slots=ints, lengths=ints, fresh=ints))
    kernels = [(step.kernel.name, step.kernel.template[0]) for step in plan.dispatches]
    assert kernels == [("delta_decode", "FLOAT32"), ("finish_decode", "FLOAT32")]


@pytest.mark.parametrize("target", [METAL, CUDA], ids=str)
@pytest.mark.parametrize("method", ["recurrent", "chunked"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scratch_is_bounded_whatever_the_length(target, method, dtype):
    sizes = {scratch_bytes(layer_plan(target, n, dtype, method=method)) for n in (32768, 100_000)}
    assert len(sizes) == 1
    assert sizes.pop() <= 256 << 20


def test_auto_steps_through_a_prefill_on_metal():
    assert pays_from(METAL, DeltaRuleParams(), "bfloat16") > 2**30


@pytest.mark.parametrize("op", ["gated_delta_rule", "gdn_layer"])
@pytest.mark.parametrize("method", ["recurrent", "chunked"])
@pytest.mark.parametrize("in_place", [True, False])
def test_passes_give_the_bits_of_one(gpu, rng, monkeypatch, op, method, in_place):
    problem = Problem.random(op, rng, (4, 193), slots=4)
    lengths = np.array([193, 70, -(2**31), 193], np.int32)
    batch = Batch(lengths=lengths, slots=[2, 0, 3, -1], fresh=[1, 0, 1, 0])

    def run(pass_bytes):
        monkeypatch.setattr(passes, "_PASS_BYTES", pass_bytes)
        put = Guarded(type(gpu)(gpu.kind))  # with no plans yet
        names = () if in_place else problem.state_out_names
        targets = dict(zip(names, put(tuple(-x for x in problem.states)), strict=False))
        arrays, options = put(problem.args), {"batch": put(batch), "method": method}
        before = put.dev.counters.dispatches
        result = getattr(ops, op)(*arrays, **options, **targets)
        count = put.dev.counters.dispatches - before
        found = [np.array(x) for x in (result, *arrays[-len(problem.states) :], *targets.values())]
        put.check()
        return count, found

    (one, expected), (many, found) = run(1 << 30), run(0)
    assert many >= 4 * one
    for array, wanted in zip(found, expected, strict=True):
        assert_same_bits(array, wanted)

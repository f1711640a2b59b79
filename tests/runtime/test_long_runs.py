import gc
import os
import sys

import numpy as np
import pytest

import metalrt
from metalrt import ops, reference
from metalrt._cases import map_arrays
from metalrt.ops._gdn.inputs import Heads, layer_inputs
from tests.metal import standin
from tests.support.arrays import UNDER_ASAN, assert_close
from tests.support.processes import environment, run_code
from tests.support.runtime import gating_inputs

STEPS = 10_000 if UNDER_ASAN else 100_000  # only resident memory, unread there, needs so many


def _usage(dev):
    import psutil

    dev.synchronize()
    gc.collect()
    native = standin.live_objects().total() if standin.loaded() else 0
    resident = 0 if UNDER_ASAN else psutil.Process().memory_info().rss
    return np.array([dev.counters.live_bytes, native, sys.getallocatedblocks(), resident])


def _decode_step(dev, rng):
    if dev.kind == "metal" and standin.IN_USE:
        # The simulator needs a millisecond for a layer, and what could leak lies around the kernel.
        inputs = list(map(dev.array, gating_inputs(rng, 1)))
        return lambda: ops.gdn_gating(*inputs)
    inputs = map_arrays(dev.array, layer_inputs(rng, (1, 1), Heads(1, 2, 16, 16), slots=2))
    batch = metalrt.Batch(slots=[1])
    return lambda: ops.topk(ops.gdn_layer(*inputs, batch=batch), 1)


def long_run(mode):
    dev = metalrt.device()
    step = _decode_step(dev, np.random.default_rng(0))
    if mode == "replayed":
        with dev.capture() as graph:
            step()
        step = graph.replay
    for _ in range(3000):
        step()
    before = _usage(dev)
    for _ in range(STEPS):
        step()
    growth = _usage(dev) - before
    # Less than one object in 200 steps, and 10 bytes a step.
    assert (growth <= [0, 0, STEPS // 200, STEPS * 10]).all(), growth


@pytest.mark.parametrize("mode", ["eager", "replayed"])
def test_a_long_run_leaves_memory_flat(dev, mode):
    """In a new process: the heap that other tests have freed turns resident as malloc reuses it."""
    run_code(f"from {__name__} import long_run; long_run({mode!r})", environment(dev))


def test_graphs_and_refused_calls_leak_nothing(dev, rng):
    inputs = list(map(dev.array, gating_inputs(rng)))

    def churn(turns):
        for _ in range(turns):
            with dev.capture() as graph:
                g, _ = ops.gdn_gating(inputs[0][:, ::-1], *inputs[1:])
            graph.replay()
            g.__dlpack__()
            for out in ((g, g), (g, g[0])):
                with pytest.raises(ValueError, match="out"):
                    ops.gdn_gating(*inputs, out=out)

    churn(100)
    before = _usage(dev)
    churn(1000)
    assert ((_usage(dev) - before)[:3] <= [0, 0, 300]).all()


if os.environ.get("METALRT_TEST_LARGE"):

    @pytest.mark.parametrize("tokens", [1, 80])
    def test_a_slot_beyond_4_gib_is_addressed(dev, rng, tokens):
        """Opt-in: it reserves 9 GiB, so that the offset in elements passes 2**31 as well."""
        *inputs, conv_state, state = layer_inputs(rng, (1, tokens), Heads(2, 4, 128, 128))
        slots = (9 << 30) // state.nbytes
        pools = [
            dev.empty((slots, *x.shape[1:]), x.dtype, storage="private")
            for x in (conv_state, state)
        ]
        for pool, values in zip(pools, (conv_state, state), strict=True):
            pool[-1:].copy_from(values)
        batch = metalrt.Batch(slots=[slots - 1])
        y = ops.gdn_layer(*map_arrays(dev.array, tuple(inputs)), *pools, batch=batch)
        assert_close(y, reference.gdn_layer(*inputs, conv_state, state), 1e-5)
        assert_close(pools[1][-1:], state, 1e-5)

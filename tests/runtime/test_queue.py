"""Barriers, submission and lifetimes of eager calls on a GPU."""

import gc
import mmap
import weakref

import numpy as np
import pytest

import metalrt
from metalrt import ops
from tests.metal import standin
from tests.support.runtime import assert_gates, counted, gating_inputs


@pytest.mark.parametrize(
    ("second", "barriers"),
    [
        pytest.param(lambda x: x[2].copy_from(x[1]), 1, id="read after write"),
        pytest.param(lambda x: x[0].copy_from(x[2]), 1, id="write after read"),
        pytest.param(lambda x: x[1, 63:].copy_from(x[2, :1]), 1, id="write after write"),
        pytest.param(lambda x: x[2].copy_from(x[0]), 0, id="read after read"),
        pytest.param(lambda x: x[2].copy_from(x[3]), 0, id="neighbours"),
    ],
)
def test_barriers_follow_the_bytes(gpu, second, barriers):
    x = gpu.zeros((4, 64))
    before = gpu.counters
    x[1].copy_from(x[0])
    second(x)
    assert counted(gpu, before) == (2, barriers, 0)


def test_only_a_buffer_with_queued_work_is_waited_for(gpu):
    idle, busy = gpu.zeros(4), gpu.zeros(4)
    before = gpu.counters
    busy.copy_from(1)
    idle.numpy()
    assert counted(gpu, before)[2] == 0
    assert busy.numpy().tolist() == busy[::-1].numpy().tolist() == [1] * 4
    assert counted(gpu, before)[2] == 1


def test_a_view_waits_for_readers_too(gpu):
    source, target = gpu.array([1, 2]), gpu.zeros(2, "int32")
    target.copy_from(source)
    source.numpy()[...] = 0
    assert target.numpy().tolist() == [1, 2]


def test_buffers_dropped_while_queued_are_not_reused(dev, rng):
    inputs = [gating_inputs(rng) for _ in range(150)]
    results = [ops.gdn_gating(*map(dev.array, arrays)) for arrays in inputs]
    for result, arrays in zip(results, inputs, strict=True):
        assert_gates(result, arrays)


def test_calls_that_share_scratch_do_not_disturb_each_other(dev, rng):
    """Reversed inputs are staged, and these go round the scratch arena several times."""
    heads = 2**16 if dev.kind == "metal" else 2**19
    inputs = gating_inputs(rng, 1, heads)
    reversed_inputs = [dev.array(array[..., ::-1])[..., ::-1] for array in inputs]
    other = [dev.zeros(array.shape)[..., ::-1] for array in inputs]
    results = []
    for _ in range(12 if dev.kind == "metal" else 3):
        results.append(ops.gdn_gating(*reversed_inputs))
        ops.gdn_gating(*other)
    for result in results:
        assert_gates(result, inputs)


def test_the_arena_does_not_grow_with_the_number_of_calls(gpu, rng):
    dev = metalrt.Device(gpu.kind)
    inputs = [dev.array(array)[..., ::-1] for array in gating_inputs(rng)]
    live = set()
    for _ in range(100):
        ops.gdn_gating(*inputs)
        dev.synchronize()
        live.add(dev.counters.live_bytes)
    assert len(live) == 1


@pytest.mark.standin
def test_scratch_is_given_back():
    with standin.playing(working_set=128 << 20):
        dev = metalrt.Device("metal")
    heads = dev.empty(1 << 20)

    def stage(rows):
        x = dev.empty((rows, 1 << 20))[:, ::-1]
        with standin.playing(fail_command_buffers=True):  # so that the simulator is spared it
            ops.gdn_gating(x, x, heads, heads)
            with pytest.raises(metalrt.ExecutionError):
                dev.synchronize()

    stage(4)
    assert dev.counters.live_bytes == heads.nbytes
    stage(1)
    assert dev.counters.live_bytes > heads.nbytes
    dev.empty((128 << 20) - heads.nbytes, "uint8")


def test_results_take_the_storage_of_the_first_argument(dev, rng):
    first, *rest = gating_inputs(rng)
    for storage in ("shared", "private"):
        g, beta = ops.gdn_gating(dev.array(first, storage=storage), *map(dev.array, rest))
        assert g.storage == beta.storage == storage


@pytest.mark.standin
def test_work_is_submitted_in_pieces_and_bounded():
    dev = metalrt.Device("metal")
    x, y = dev.zeros(4), dev.zeros(4)
    start, most = standin.counters(), 0
    for _ in range(64 * 50):
        x.copy_from(y)
        most = max(most, standin.counters()["unfinished"])
    made = standin.counters() - start
    assert (made["command_buffers"], made["encoders"]) == (50, 50)
    assert 2 <= most <= 17
    dev.synchronize()


@pytest.mark.standin
def test_flush_submits_without_waiting():
    dev = metalrt.Device("metal")
    x = dev.zeros(4)
    with standin.playing(stalled=True):
        x.copy_from(1)
        dev.flush()
        assert (standin.counters()["unfinished"], dev.counters.waits) == (1, 0)
    assert x.numpy().all()


def _pages():
    """Memory that Metal can wrap: whole 16 KB pages."""
    raw = np.frombuffer(mmap.mmap(-1, 2 * 16384), np.uint8)
    start = -raw.ctypes.data % 16384
    return raw[start : start + 16384].view(np.int32)


@pytest.mark.standin
def test_hazards_follow_memory_and_not_handles():
    dev, pages = metalrt.device("metal"), _pages()
    first, second, copy = dev.wrap(pages), dev.wrap(pages), dev.zeros(4096, "int32")
    first.copy_from(7)
    copy.copy_from(second)
    assert (copy.numpy() == 7).all()
    first.copy_from(8)
    assert (second.numpy() == 8).all()


@pytest.mark.standin
def test_wrapped_memory_lives_until_the_device_has_finished():
    dev, pages = metalrt.device("metal"), _pages()
    alive = weakref.ref(pages)
    dev.wrap(pages).copy_from(1)
    del pages
    gc.collect()
    assert alive() is not None
    dev.synchronize()
    assert alive() is None

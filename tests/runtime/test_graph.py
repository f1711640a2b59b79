import gc
import threading
import tracemalloc

import numpy as np
import pytest

import metalrt
from metalrt import ops
from tests.support.runtime import assert_gates, counted, gating_inputs


def test_capture_runs_nothing_and_replay_reads_the_buffers_afresh(dev, rng):
    buffers = [dev.zeros(array.shape) for array in gating_inputs(rng)]
    witness = dev.zeros(1)
    with dev.capture() as graph:
        results = ops.gdn_gating(*buffers)
        witness.copy_from(1)
    assert witness.numpy()[0] == 0
    for _ in range(3):
        inputs = gating_inputs(rng)
        for buffer, array in zip(buffers, inputs, strict=True):
            buffer.copy_from(array)
        graph.replay()
        assert_gates(results, inputs)
    assert witness.numpy()[0] == 1


def test_a_graph_owns_what_it_uses_and_freezes_lists(dev):
    lengths = [2]
    with dev.capture() as graph:
        _, indices = ops.topk(dev.array([[1.0, 3, 9]], storage="private"), 1, lengths=lengths)
    lengths[0] = 3
    clutter = [dev.zeros(3, storage=storage) for storage in ("shared", "private") * 8]
    graph.replay()
    del graph, clutter
    assert np.array(indices).tolist() == [[1]]


def test_buffers_made_during_capture_are_filled_once(dev):
    with dev.capture() as graph:
        pair = dev.array([1, 2], storage="private")
        spare = dev.zeros(1, "int32", storage="private")
        pair[:1].copy_from(pair[1:])
        pair[1:].copy_from(spare)
    graph.replay()
    assert np.array(pair).tolist() == [2, 0]
    graph.replay()
    assert np.array(pair).tolist() == [0, 0]


def test_numpy_arrays_can_be_captured_on_the_cpu(rng):
    inputs = gating_inputs(rng)
    with metalrt.device("cpu").capture() as graph:
        results = ops.gdn_gating(*inputs)
    inputs[0] += 1
    graph.replay()
    assert_gates(results, inputs)


@pytest.mark.parametrize(
    "action",
    [
        lambda dev, x, other: x.numpy(),
        lambda dev, x, other: np.array(dev.zeros(1, storage="private")),
        lambda dev, x, other: x.__dlpack__(),
        lambda dev, x, other: dev.synchronize(),
        lambda dev, x, other: dev.flush(),
        lambda dev, x, other: other.replay(),
        lambda dev, x, other: other.profile(),
        lambda dev, x, other: dev.capture().__enter__(),
        lambda dev, x, other: ops.topk(metalrt.Device("cpu").zeros(4), 1),
    ],
)
def test_what_cannot_be_recorded_is_refused(dev, action):
    x = dev.zeros(4)
    with dev.capture() as other:
        x.copy_from(2)
    with pytest.raises(metalrt.CaptureError, match="captur"), dev.capture() as graph:
        x.copy_from(1)
        action(dev, x, other)
    with pytest.raises(metalrt.CaptureError, match="without an exception"):
        graph.replay()
    assert not x.numpy().any()
    other.replay()
    assert (x.numpy() == 2).all()


def test_a_graph_is_captured_once(dev):
    with dev.capture() as graph:
        pass
    graph.replay()
    assert graph.profile() == []
    with pytest.raises(metalrt.CaptureError, match="once"), graph:
        pass


def test_capture_is_per_thread(dev):
    mine, theirs = dev.zeros(1), dev.zeros(1)
    with dev.capture():
        mine.copy_from(1)
        thread = threading.Thread(target=lambda: (theirs.copy_from(1), dev.synchronize()))
        thread.start()
        thread.join()
    assert (mine.numpy()[0], theirs.numpy()[0]) == (0, 1)


def test_independent_chains_share_barriers(dev):
    chains = dev.array(np.arange(3 * 5 * 8, dtype=np.int32).reshape(3, 5, 8))
    with dev.capture() as graph:
        for chain in chains:
            for link in range(4):
                chain[link + 1].copy_from(chain[link])
    before = dev.counters
    graph.replay()
    assert counted(dev, before) == (12, 3, 0)
    assert (chains.numpy() == chains.numpy()[:, :1]).all()
    title, *stages = str(graph).splitlines()
    assert "12 dispatches in 4 stages" in title
    assert [stage.count("strided_copy") for stage in stages] == [3] * 4


def test_profile_times_each_kernel(dev, rng):
    inputs = gating_inputs(rng)
    buffers = list(map(dev.array, inputs))
    with dev.capture() as graph:
        results = ops.gdn_gating(*buffers)
        dev.empty(results[0].shape).copy_from(results[0])
    names, seconds = zip(*graph.profile(), strict=True)
    assert [name.partition("<")[0] for name in names] == ["gdn_gating", "strided_copy"]
    assert all(0 <= value < 10 for value in seconds)
    assert_gates(results, inputs)


def test_replay_allocates_nothing(dev, rng):
    with dev.capture() as graph:
        ops.gdn_gating(*(dev.array(array)[..., ::-1] for array in gating_inputs(rng)))
    graph.replay()
    live, turns = dev.counters.live_bytes, iter([None] * 10)
    tracemalloc.start()
    try:
        for _ in turns:
            graph.replay()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (peak, dev.counters.live_bytes) == (0, live)


def _random_step(rng, size):
    """A copy or an op between random views of two blocks, which is applied to any blocks."""
    length = int(rng.integers(1, 24))

    def view():
        step = int(rng.choice([1, 1, 2, -1, -3]))
        start = int(rng.integers(size - length * abs(step)))
        block, window = int(rng.integers(2)), slice(start, start + length * abs(step))
        return lambda blocks: blocks[block][window][::step]

    source, target, *others = (view() for _ in range(5))
    if rng.random() < 0.6:
        return lambda blocks: target(blocks).copy_from(source(blocks))

    def gate(blocks):
        g, beta = ops.gdn_gating(source(blocks), *(other(blocks) for other in others))
        target(blocks).copy_from(beta)
        source(blocks).copy_from(g)

    return gate


@pytest.mark.parametrize("seed", range(6))
def test_any_schedule_gives_the_bytes_of_running_in_order(dev, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([80, 300, 1000]))
    data = rng.standard_normal((2, size), np.float32)
    steps = [_random_step(rng, size) for _ in range(40)]
    in_order, eager, scheduled = ([dev.array(row) for row in data] for _ in range(3))
    with dev.capture() as graph:
        for step in steps:
            step(scheduled)
    for _ in range(2):
        for step in steps:
            step(in_order)
            dev.synchronize()
        for step in steps:
            step(eager)
        graph.replay()
    for blocks in (eager, scheduled):
        for block, expected in zip(blocks, in_order, strict=True):
            assert block.numpy().tobytes() == expected.numpy().tobytes()
    stages = graph._stage_names()
    assert len(stages) < sum(map(len, stages))


def test_a_finaliser_that_the_collector_calls_is_no_part_of_a_capture(dev):
    cleaned, recorded, seen = dev.zeros(4), dev.zeros(4), []

    def stream():
        try:
            yield
        finally:
            cleaned.copy_from(1)
            dev.synchronize()
            seen.append(cleaned.tolist())

    cycle = [stream()]
    next(cycle[0])
    cycle.append(cycle)
    with dev.capture() as graph:
        del cycle
        gc.collect()
        recorded.copy_from(2)
    assert seen == [[1] * 4] and recorded.tolist() == [0] * 4
    cleaned.copy_from(0)
    graph.replay()
    assert cleaned.tolist() == [0] * 4 and recorded.tolist() == [2] * 4

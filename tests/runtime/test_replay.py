"""What a whole token needs of a graph: little memory, quick capture, and running ahead."""

import threading

import numpy as np
import pytest

import metalrt
from metalrt import ops, reference
from tests.metal import standin
from tests.support.arrays import assert_close
from tests.support.runtime import counted, gating_inputs


def _chain(x, others, links, gating=ops.gdn_gating):
    for _ in range(links):
        x = gating(x, x, *others)[1]
    return x


def test_a_chain_holds_two_links(dev, rng):
    dev = metalrt.Device(dev.kind)
    x, _, *others = gating_inputs(rng, 64, 16)
    buffers = list(map(dev.array, (x, *others)))
    before = dev.counters.live_bytes
    with dev.capture() as graph:
        y = _chain(buffers[0], buffers[1:], 24)
    assert dev.counters.live_bytes - before == 3 * x.nbytes  # the op has two results
    for _ in range(2):
        graph.replay()
        assert_close(y, _chain(x, others, 24, reference.gdn_gating), 1e-5)


def test_reuse_leaves_independent_chains_side_by_side(dev, rng):
    x, _, *others = map(dev.array, gating_inputs(rng))
    with dev.capture() as graph:
        ends = [_chain(x, others, 6) for _ in range(3)]
    assert [len(stage) for stage in graph._stage_names()] == [3] * 6
    graph.replay()
    assert ends[0].numpy().tobytes() == ends[1].numpy().tobytes() == ends[2].numpy().tobytes()


def test_overlap_is_given_up_when_it_costs_much_memory():
    dev = metalrt.Device("cpu")
    x, heads = dev.empty((1 << 16, 16)), dev.empty(16)
    before = dev.counters.live_bytes
    with dev.capture():
        for _ in range(50):
            ops.gdn_gating(x, x, heads, heads)
        assert dev.counters.live_bytes - before <= 2 * x.nbytes + (16 << 20)


def test_memory_that_the_host_fills_or_still_sees_is_not_reused(dev):
    def best(x, **options):
        return ops.topk(x, 4, **options)[0]

    with dev.capture() as graph:
        kept = best(dev.array([4.0, 3, 2, 1]), lengths=4)[1:]
        best(best(best(dev.zeros(4))))
        late = dev.empty(4)
        ends = best(late), best(dev.array([9.0, 8, 7, 6]))
    late.numpy()[:] = 5
    for _ in range(2):
        graph.replay()
        assert [x.numpy().tolist() for x in (kept, *ends)] == [[3, 2, 1], [5] * 4, [9, 8, 7, 6]]


def test_a_result_that_another_capture_reads_is_not_reused(dev):
    copy, other = dev.zeros(4), dev.capture()

    def read(result):
        with other:
            copy.copy_from(result)

    with dev.capture() as graph:
        thread = threading.Thread(target=read, args=ops.topk(dev.array([4.0, 3, 2, 1]), 4)[:1])
        thread.start()
        thread.join()
        x = dev.zeros(4)
        for _ in range(4):
            x = ops.topk(x, 4)[0]
    graph.replay()
    other.replay()
    assert copy.numpy().tolist() == [4, 3, 2, 1]


def test_each_dispatch_takes_its_earliest_stage(rng):
    dev = metalrt.device("cpu")
    x, recorded = dev.zeros(3000, "uint8"), []
    with dev.capture() as graph:
        for _ in range(300):
            length, source, target = rng.integers([1, 0, 0], [200, 2800, 2800]).tolist()
            if abs(source - target) < length:
                continue
            x[target : target + length].copy_from(x[source : source + length])
            read, written = (set(range(start, start + length)) for start in (source, target))
            after = [s for s, r, w in recorded if w & (read | written) or r & written]
            recorded.append((max(after, default=-1) + 1, read, written))
    widths = np.bincount([stage for stage, _, _ in recorded]).tolist()
    assert [len(stage) for stage in graph._stage_names()] == widths


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[:1].numpy(),
        np.array,
        lambda x: x.__dlpack__(),
        lambda x: ops.topk(x, 1),
    ],
)
def test_a_result_cannot_be_read_before_the_first_replay(dev, read):
    with dev.capture() as graph:
        values, indices = ops.topk(dev.array([1.0, 2.0]), 2)
    with pytest.raises(metalrt.CaptureError, match="until its graph has been replayed"):
        read(values)
    indices.copy_from(7)
    assert indices.numpy().tolist() == [7, 7]
    graph.replay()
    read(values)


def _counter(dev):
    """A graph that moves the next of the numbers 1 to 8 into a ring, and a view of the ring."""
    numbers, ring = dev.array(np.arange(1, 9, dtype=np.int32)), dev.zeros(2, "int32")
    with dev.capture() as graph:
        ring[1:].copy_from(ring[:1])
        ring[:1].copy_from(numbers[:1])
        numbers[:-1].copy_from(numbers[1:])
    return graph, ring.numpy()


def test_a_ticket_waits_for_its_own_replay(dev):
    graph, ring = _counter(dev)
    before, ticket = dev.counters, graph.replay()
    for token in range(1, 6):
        ahead = graph.replay()
        ticket.wait()
        ticket.wait()
        assert ring.max() >= token
        if dev.kind == "metal" and standin.IN_USE:
            assert ring[0] == token  # it runs nothing that nobody waits for
        ticket = ahead
    assert counted(dev, before)[2] == (0 if dev.kind == "cpu" else 5)
    assert dev.counters.replays - before.replays == 6
    with pytest.raises(metalrt.CaptureError, match="wait"), dev.capture():
        ticket.wait()


@pytest.mark.standin
def test_a_failure_spoils_every_ticket_that_was_outstanding():
    dev = metalrt.Device("metal")
    graph, _ = _counter(dev)
    good = graph.replay()
    good.wait()
    with standin.playing(fail_command_buffers=2):
        failed = graph.replay()
    after = graph.replay()
    with pytest.raises(metalrt.ExecutionError, match=r"Interactivity.*display sleep.*AGX_RELAX"):
        dev.synchronize()
    for ticket in (failed, after, failed):
        with pytest.raises(metalrt.ExecutionError, match="Interactivity"):
            ticket.wait()
    good.wait()
    graph.replay().wait()


@pytest.mark.standin
def test_a_capture_compiles_its_kernels_together(monkeypatch):
    from tests.metal.standin import shaders

    meeting, compile_source = threading.Barrier(2, timeout=60), shaders.compile_source
    monkeypatch.setattr(
        shaders, "compile_source", lambda *a: (meeting.wait(), compile_source(*a))[1]
    )
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    dev = metalrt.Device("metal")
    x = dev.array(np.arange(8, dtype=np.int32))
    with dev.capture() as graph:
        x[:4].copy_from(x[4:])
        x[4:5].copy_from(x[1:2])
    graph.replay()
    assert x.numpy().tolist() == [4, 5, 6, 7, 5, 5, 6, 7]

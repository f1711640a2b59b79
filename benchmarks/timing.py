"""Whole-call time and device time, for each framework's queue."""

import statistics
import time

_ROUND_SECONDS = 2e-3  # long enough to hide the clock, and a GPU's one wait
_GRAPH_SECONDS = 2e-3
_TURN_SECONDS = 0.05
# The first calls of a turn wake threads up, so slow ones get longer to give this many times.
_TURN_TIMES, _LONG_TURN_SECONDS = 15, 0.8


class Clock:
    """pytest-benchmark's timer. It finishes queued work, and counts time per call of the row."""

    def __init__(self):
        self.__name__ = self.__qualname__ = "Clock"
        self.finish = lambda: None
        self.calls = 1

    def __call__(self):
        self.finish()
        return time.perf_counter() / self.calls


def finisher(framework, dev):
    """The function that waits for a framework's queued work."""
    if dev.kind == "cpu" or framework == "host":
        return lambda: None
    if framework == "torch":
        import torch

        return (torch.cuda if dev.kind == "cuda" else torch.mps).synchronize
    if framework == "mlx":
        import mlx.core as mx

        return mx.synchronize
    return dev.synchronize


def eager(timed):
    """`timed.call`, made to start its work: MLX computes only what is asked for."""
    if timed.framework != "mlx":
        return timed.call
    import mlx.core as mx

    return lambda: mx.async_eval(timed.call())


def schedule(call, finish, seconds):
    """Warms a call up, and returns the rounds and iterations that take about `seconds`."""
    count, start = 0, time.perf_counter()
    while count == 0 or time.perf_counter() - start < seconds / 5:
        for _ in range(count + 1):
            call()
        finish()
        count += count + 1
    each = (time.perf_counter() - start) / count
    iterations = max(1, int(_ROUND_SECONDS / each))
    return max(3, int(seconds / (each * iterations))), iterations


def settle(dev):
    """Lets the last contender's threads stop spinning."""
    if dev.kind == "cpu":
        time.sleep(0.1)


def _turn_seconds(timed, dev):
    call, finish = eager(timed), finisher(timed.framework, dev)
    settle(dev)
    times, count, first = [], 1, time.perf_counter()
    while not times or time.perf_counter() - first < (
        _LONG_TURN_SECONDS if len(times) < _TURN_TIMES else _TURN_SECONDS
    ):
        start = time.perf_counter()
        for _ in range(count):
            call()
        finish()
        times.append((time.perf_counter() - start) / count)
        count = max(1, min(8 * count, int(_ROUND_SECONDS / times[-1])))
    return statistics.median_low(times) / timed.calls


def median_by(key, items):
    """The item with the median key, or the lower of the two in the middle."""
    return sorted(items, key=key)[(len(items) - 1) // 2]


def in_turns(ours, theirs, dev, turns):
    """Both whole-call times, from the turn with the median ratio.

    A machine whose speed drifts is much the same for the two halves of one turn.
    """
    pairs = [(_turn_seconds(ours, dev), _turn_seconds(theirs, dev)) for _ in range(turns)]
    return median_by(lambda pair: pair[1] / pair[0], pairs)


def _metalrt_graph(dev, call, repeats):
    with dev.capture() as graph:
        for _ in range(repeats):
            call()
            graph._fence()  # a torch graph's calls run one after another, and so must these
    return graph._device_seconds


def _torch_graph(_, call, repeats):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()

    def run():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the GPU busy while the timed replay is launched
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return run


def device_seconds(timed, dev):
    """The median time per call inside a replayed graph, or None where there is no such graph."""
    if dev.kind == "cpu" or not timed.capturable:
        return None
    if timed.framework == "metalrt":
        capture = _metalrt_graph
    elif timed.framework == "torch" and dev.kind == "cuda":
        capture = _torch_graph
    else:
        return None
    once = capture(dev, timed.call, 1)
    repeats = max(1, min(256 // timed.calls, int(_GRAPH_SECONDS / min(once(), once()))))
    run = capture(dev, timed.call, repeats)
    return statistics.median(run() for _ in range(9)) / (repeats * timed.calls)

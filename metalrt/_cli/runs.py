"""Timed runs of a model on random tokens, for `demo` and `bench`."""

import time
from collections.abc import Callable

import numpy as np

from metalrt import Batch, Buffer, Graph, models
from metalrt.models._network import Network, Pass, storage

_PAGE = 64
_REPEATS = 10


def random_tokens(network: Network, count: int) -> list[int]:
    return [
        int(token) for token in np.random.default_rng(0).integers(network.vocabulary, size=count)
    ]


def time_prefill(sequence: models.Sequence, tokens: list[int]) -> float:
    """Seconds a token."""
    start = time.perf_counter()
    sequence.feed(tokens)
    return (time.perf_counter() - start) / len(tokens)


def time_decode(sequence: models.Sequence, count: int) -> float:
    """Seconds a greedy token, after one that may capture a graph. It appends `count` + 2."""
    times = [time.perf_counter() for _ in sequence.generate([0], max_tokens=count + 1, stop=())]
    return (times[-1] - times[0]) / count


def best_seconds(graph: Graph) -> float:
    """The least of several runs' times on the device."""
    return min(graph._device_seconds() for _ in range(_REPEATS))


class BareSequence:
    """One sequence's caches without a decoder, for looking inside a forward pass."""

    def __init__(self, network: Network, length: int) -> None:
        pages = -(-length // _PAGE)
        self._device = network.device
        self._caches = network.new_caches(1, pages, _PAGE)
        for cache in self._caches:
            for keys in cache.paged:
                keys.copy_from(0)  # so that a pass can start anywhere
        self._table = self.array([list(range(pages))])

    def array(self, numbers: list[int] | list[list[int]]) -> Buffer:
        return self._device.array(numbers, storage=storage(self._device))

    def at(self, position: int, tap: Callable[[int, Buffer], None] | None = None) -> Pass:
        batch = Batch(slots=self.array([0]))
        return Pass(self.array([position]), batch, self._table, self._caches, tap)

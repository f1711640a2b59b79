"""Timed runs of a model on random tokens, for `demo` and `bench`."""

import time

import numpy as np

from metalrt import Graph, models
from metalrt.models._network import Network

_REPEATS = 10


def random_tokens(network: Network, count: int, seed: int = 0) -> list[int]:
    """A timed prompt needs a seed of its own, or a decoder would find it in its prefix cache."""
    return list(map(int, np.random.default_rng(seed).integers(network.vocabulary, size=count)))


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

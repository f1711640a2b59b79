"""Qwen4's layers at their real shape: beside llama.cpp, and as the context grows."""

import dataclasses

import numpy as np

from benchmarks.checkpoints import model_of
from benchmarks.harness import Case, Row, Timed, assert_close, compare
from benchmarks.test_tokens import Tokens
from metalrt.models._context import BareCaches, Paged

_NAME, _KIND = "Qwen4 (4 layers)", "Q4_0"  # its rows of 640 and 320 rule out blocks of 256
_SHORT = 4096


def _row(phase, target, **shape):
    shape |= {"name": _NAME, "kind": _KIND}
    peers = {"cpu": {"llama_cpp": target}, "metal": {"llama_cpp": None}, "cuda": {}}
    return Row(f"{_NAME} {_KIND}, {phase}", shape, **peers)


test_layers = compare(
    Tokens,
    _row("decode", 1.3),
    _row("8 rows", 2, rows=8),
    _row("prefill 512", 2, rows=512, keys=0),
    _row("decode at 2,040 keys", None, keys=2040),
)


class LongContext(Case):
    """One token's forward pass and head. The caches hold random keys, which takes no prefill."""

    def __init__(self, dev, keys):
        super().__init__(dev)
        self.keys, self.network = keys, model_of(dev, _NAME, _KIND)._network
        self.bare = BareCaches(dev, self.network.caches, keys + 1)
        for cache, array in self.bare.arrays.items():
            if isinstance(cache, Paged):
                array.copy_from(self.rng.standard_normal(array.shape, np.float32))
        self.bytes = self.network.token_bytes

    def _timed(self, position):
        network, tokens = self.network, self.bare.ints([[1000]])
        rows = self.put(network.host_input(np.array([[3, 2, 1000]]))[None])
        ctx = dataclasses.replace(self.bare.at(position), from_host=rows)
        with self.dev.capture() as graph:
            logits = network.logits(network.forward(tokens, ctx))

        def verify():
            states = [x for cache, x in self.bare.arrays.items() if not isinstance(cache, Paged)]
            before = [state.copy() for state in states]
            eager = np.array(network.logits(network.forward(tokens, ctx)))
            for state, saved in zip(states, before, strict=True):
                state.copy_from(saved)
            graph.replay()
            assert_close(logits, eager, 1e-6)

        return Timed(graph.replay, verify, capturable=False)

    def metalrt(self):
        return self._timed(self.keys)

    def at_4096_keys(self):
        return self._timed(_SHORT)


_FLAT = {kind: {"at_4096_keys": 1 / 1.3} for kind in ("cpu", "cuda", "metal")}
test_long_context = compare(
    LongContext, Row(f"{_NAME} {_KIND}, a token at 131,072 keys", {"keys": 131_072}, **_FLAT)
)

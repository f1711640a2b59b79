"""Top-k: the shapes of drafting and of sparse attention, their neighbours, and awkward scores."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, compare, to_numpy
from benchmarks.onnx_graph import bound_graph
from metalrt import ops, reference
from metalrt._dtypes import to_numpy as numpy_dtype

_VOCABULARY = 248_320


def _clustered(drawn):
    """A few neighbouring floats, and outliers that stretch any histogram."""
    scores = 1 + np.round(3 * drawn) * np.float32(2**-23)
    scores[:, ::5000], scores[:, 1::5000] = 1e30, -1e30
    return scores


_PATTERNS = {
    "constant": np.ones_like,
    "ascending": np.sort,
    "descending": lambda drawn: -np.sort(drawn),
    "clustered": _clustered,
}


class Topk(Case):
    def __init__(self, dev, rows, length, k, dtype="float32", pattern=None):
        super().__init__(dev)
        self.drawn = self.rng.standard_normal((rows, length), np.float32)
        scores = _PATTERNS[pattern](self.drawn) if pattern else self.drawn
        self.scores = scores.astype(numpy_dtype(dtype))
        self.k, self.shape = k, (rows, k)
        self.bytes = self.scores.nbytes + 8 * rows * k

    def _ours(self, scores):
        placed, k, topk = self.put(scores), self.k, ops.topk
        out = topk(placed, k)

        def call():
            topk(placed, k, out=out)

        def verify():
            call()
            for result, expected in zip(out, reference.topk(scores[-2:], k), strict=True):
                np.testing.assert_array_equal(to_numpy(result)[-2:], expected)

        return Timed(call, verify)

    def _peer(self, call, framework):
        """`call` returns indices. A peer may order them, and break ties, as it likes."""

        def verify():
            chosen = np.take_along_axis(self.scores[-2:], to_numpy(call())[-2:].astype(int), -1)
            expected, _ = reference.topk(self.scores[-2:], self.k)
            np.testing.assert_array_equal(np.sort(chosen.astype(float)), np.sort(expected))

        return Timed(call, verify, framework)

    def metalrt(self):
        return self._ours(self.scores)

    def metalrt_on_random(self):
        return self._ours(self.drawn)

    def onnxruntime(self):
        scores = self.put(self.scores).numpy()
        out = {
            "values": np.empty(self.shape, np.float32),
            "indices": np.empty(self.shape, np.int64),
        }
        node = ("TopK", ["scores", "k"], list(out))
        run = bound_graph(self.dev, [node], {"scores": scores}, out, {"k": [self.k]})
        self.kept = scores
        return self._peer(lambda: run() or out["indices"], "host")

    def argpartition(self):
        scores, k = self.scores, self.k
        return self._peer(lambda: np.argpartition(scores, -k)[:, -k:], "host")

    def torch_topk(self):
        """Sorted for a small k, and unsorted, which is faster, for a large one."""
        import torch

        scores, k = self.torch_tensor(self.scores), self.k
        out = tuple(torch.topk(scores, k))
        return self._peer(lambda: torch.topk(scores, k, sorted=k <= 32, out=out)[1], "torch")

    def mlx_argpartition(self):
        import mlx.core as mx

        scores, k = self.mlx_array(self.scores), self.k
        return self._peer(lambda: mx.argpartition(scores, -k)[:, -k:], "mlx")


def _row(rows, length, k, cpu=None, cuda=None, dtype="float32"):
    name = f"Top-{k} of {rows} x {length:,}" + ("" if dtype == "float32" else f", {dtype}")
    peer = "torch_topk" if dtype != "float32" else "onnxruntime" if k <= 32 else "argpartition"
    shape = {"rows": rows, "length": length, "k": k, "dtype": dtype}
    return Row(name, shape, {peer: cpu}, {"torch_topk": cuda}, {"mlx_argpartition": None})


def _pattern_row(rows, length, k, pattern):
    """The target is to take at most three times as long as on random scores."""
    peers = {"metalrt_on_random": 1 / 3}
    shape = {"rows": rows, "length": length, "k": k, "pattern": pattern}
    return Row(f"Top-{k} of {rows} x {length:,}, {pattern}", shape, peers, peers, peers)


test_topk = compare(
    Topk,
    _row(7, _VOCABULARY, 16, cpu=7, cuda=8),
    _row(1, 32_768, 512, cpu=2, cuda=3),
    _row(64, 32_768, 512, cpu=5, cuda=3),
    _row(7, _VOCABULARY + 1, 17),
    _row(7, _VOCABULARY, 16, dtype="bfloat16"),
    _row(1, 32_769, 513),
    _row(1, 32_768, 2048),
    _row(1, 2**20, 2048),
    _row(4096, 256, 8),
    *(
        _pattern_row(*shape, pattern)
        for shape in ((7, _VOCABULARY, 16), (1, 32_768, 512))
        for pattern in _PATTERNS
    ),
)

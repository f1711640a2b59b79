"""The indexer, scores and selection together, against the same work as separate ops."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, compare, to_numpy
from benchmarks.onnx_graph import bound_graph
from metalrt import ops, reference
from metalrt._dtypes import to_numpy as numpy_dtype


class Indexer(Case):
    """With `capacity`, ours gets a cache that long, of which `length` keys are visible."""

    def __init__(self, dev, queries=1, length=32_768, heads=64, dim=128, k=512, **options):
        super().__init__(dev)
        dtype = options.get("dtype", "float32" if dev.kind == "cpu" else "bfloat16")
        shapes = (1, queries, heads, dim), (1, length, dim), (1, queries, heads)
        drawn = (self.rng.standard_normal(shape, np.float32) for shape in shapes)
        self.inputs = tuple(x.astype(numpy_dtype(dtype)) for x in drawn)
        self.k, self.capacity, self.matrix = k, options.get("capacity"), dtype != "float32"
        self.bytes = sum(x.nbytes for x in self.inputs) + 4 * queries * k
        self.flops = 2 * queries * length * heads * dim

    def _timed(self, call, framework, tolerance):
        """`call` returns indices. The last query's must have the best scores, but for rounding."""

        def verify():
            q, keys, weights = self.inputs
            scores = reference.indexer_scores(q[:, -1:], keys, weights[:, -1:])[0, 0]
            indices = to_numpy(call())[0, -1]
            assert len(set(indices)) == self.k
            best = np.sort(scores)[-self.k :]
            np.testing.assert_allclose(np.sort(scores[indices]), best, rtol=tolerance)

        return Timed(call, verify, framework)

    def metalrt(self):
        q, keys, weights = self.inputs
        options = {"k": self.k}
        if self.capacity:
            options["start_pos"] = self.put(np.array([keys.shape[1] - 1], np.int32))
            keys = np.pad(keys, ((0, 0), (0, self.capacity - keys.shape[1]), (0, 0)))
        args = tuple(map(self.put, (q, keys, weights)))
        options["out"] = ops.indexer_topk(*args, **options)
        return self._timed(lambda: ops.indexer_topk(*args, **options), "metalrt", 1e-5)

    def onnxruntime(self):
        """The keys are transposed beforehand, and every input is float32."""
        q, keys, weights = (x[0].astype(np.float32) for x in self.inputs)
        arrays = {"q": q, "keys": keys.T.copy(), "weights": weights[:, None]}
        self.kept = inputs = {name: self.put(x).numpy() for name, x in arrays.items()}
        shape = (len(q), 1, self.k)
        out = {"values": np.empty(shape, np.float32), "indices": np.empty(shape, np.int64)}
        nodes = [
            ("MatMul", ["q", "keys"], ["products"]),
            ("Relu", ["products"], ["rectified"]),
            ("MatMul", ["weights", "rectified"], ["scores"]),
            ("TopK", ["scores", "k"], list(out)),
        ]
        run = bound_graph(self.dev, nodes, inputs, out, {"k": [self.k]})
        return self._timed(lambda: run() or out["indices"].swapaxes(0, 1), "host", 1e-5)

    def pytorch(self):
        """In the inputs' dtype throughout, and unsorted."""
        q, keys, weights = map(self.torch_tensor, self.inputs)

        def call():
            products = (q.flatten(1, 2) @ keys.mT).relu_().unflatten(1, q.shape[1:3])
            return (weights[:, :, None] @ products)[:, :, 0].topk(self.k, sorted=False)[1]

        return self._timed(call, "torch", 3e-2)

    def mlx(self):
        import mlx.core as mx

        q, keys, weights = map(self.mlx_array, self.inputs)

        def call():
            products = mx.maximum(q @ keys[:, None].swapaxes(-1, -2), 0)
            scores = (weights[:, :, None] @ products)[:, :, 0]
            return mx.argpartition(scores, -self.k)[..., -self.k :]

        return self._timed(call, "mlx", 3e-2)


def _row(name, cpu=None, cuda=None, **shape):
    return Row(f"Indexer, {name}", shape, {"onnxruntime": cpu}, {"pytorch": cuda}, {"mlx": None})


test_indexer = compare(
    Indexer,
    _row("1 query x 32,768 keys", cpu=1.25, cuda=2),
    _row("64 queries", cpu=1.25, cuda=3, queries=64),
    _row("k 2048", k=2048),
    _row("32 heads, k 2048", heads=32, k=2048),
    _row("65 heads, 32,769 keys", heads=65, length=32_769),
    _row("4 heads of 256, 8192 keys", heads=4, dim=256, length=8192),
    _row("2,000 visible keys of 131,072", length=2000, capacity=131_072),
    Row("Indexer, bfloat16", {"dtype": "bfloat16"}, cpu={"onnxruntime": None}),
    Row("Indexer, float32", {"dtype": "float32"}, cuda={"pytorch": None}, metal={"mlx": None}),
)

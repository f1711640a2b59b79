"""The products, on the matrices of real models. Each call meets weights that no cache holds."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import ops, reference
from metalrt._dtypes import to_numpy
from metalrt.ops._linear.cases import random_blocks

_FOOTPRINT = 200 << 20
_CHECKED_ROWS = 2
_SMALL_TYPES = "Q2_K", "Q3_K", "IQ3_S", "MXFP4", "MLX2", "MLX3"


class Linear(Case):
    matrix = True

    def __init__(self, dev, type, rows, shape):
        super().__init__(dev)
        self.type, self.shape = type, shape
        self.x = self.rng.standard_normal((rows, shape[1]), np.float32)
        self.arrays = self._random(type)
        self.bytes = sum(array.nbytes for array in self.arrays)
        self.copies = -(-_FOOTPRINT // self.bytes) if rows <= 16 else 1
        self.footprint = self.copies * self.bytes
        # The CPU's measured limit is that of floats, which its integer products exceed.
        if dev.kind != "cpu" or type == "BF16":
            self.flops = 2 * self.x.size * shape[0]
        self.expected = reference.linear(self.x[:_CHECKED_ROWS], self._pack(type, self.arrays))

    def _random(self, type):
        if not type.startswith("MLX"):
            return (random_blocks(self.rng, type, self.shape),)
        bits = int(type[3])
        data = self.rng.integers(0, 2**32, (self.shape[0], self.shape[1] * bits // 32), np.uint32)
        scales = self.rng.standard_normal((self.shape[0], self.shape[1] // 64))
        return data, *(
            x.astype(to_numpy("bfloat16")) for x in (scales, (0.5 - 2 ** (bits - 1)) * scales)
        )

    def _pack(self, type, arrays):
        if type.startswith("MLX"):
            return ops.Weight.from_mlx(*arrays, bits=int(type[3]), device=self.dev)
        return ops.Weight.from_gguf(*arrays, type, device=self.dev)

    def _timed(self, call, result, framework):
        def verify():
            assert_close(result(call())[:_CHECKED_ROWS], self.expected, 1e-2)

        return Timed(call, verify, framework, self.copies)

    def metalrt(self):
        weights = [self._pack(self.type, self.arrays) for _ in range(self.copies)]
        x, linear = self.put(self.x), ops.linear
        out = linear(x, weights[0])

        def call():
            for weight in weights:
                linear(x, weight, out=out)

        return self._timed(call, lambda _: out, "metalrt")

    def q4_k_of_equal_bytes(self):
        width = self.shape[1]
        shape = self.bytes * 256 // (144 * width), width
        return Linear(self.dev, "Q4_K", len(self.x), shape).metalrt()

    def ggml(self):
        from benchmarks.ggml_products import Products

        threads = self.dev._registry.target.cores
        products = Products(*self.arrays, self.type, self.x, self.copies, threads)
        return self._timed(products.run, lambda _: products.result(), "host")

    def mlx(self):
        import mlx.core as mx

        x, bits = self.mlx_array(self.x), int(self.type[3])
        weights = [[self.mlx_array(a) for a in self.arrays] for _ in range(self.copies)]

        def call():
            return [mx.quantized_matmul(x, *weight, group_size=64, bits=bits) for weight in weights]

        return self._timed(call, lambda results: results[-1], "mlx")


def _row(type, rows, shape):
    peers = {}
    if rows == 1 and type in ("Q6_K", "IQ4_XS", "MLX4", "BF16"):
        peers["q4_k_of_equal_bytes"] = 0.8
    cpu, metal = (
        (peers, peers | {"mlx": None}) if "MLX" in type else (peers | {"ggml": None}, peers)
    )
    name = f"Linear, {rows} x {shape[1]} to {shape[0]}, {type}"
    return Row(name, {"type": type, "rows": rows, "shape": shape}, cpu, peers, metal)


test_linear = compare(
    Linear,
    *(_row("Q4_0", rows, (1536, 576)) for rows in (1, 8, 512)),
    *(_row(type, rows, (9216, 2560)) for type in ("Q4_K", "Q8_0", "MLX4") for rows in (1, 8, 512)),
    *(_row(type, rows, (9216, 2560)) for type in _SMALL_TYPES for rows in (1, 8, 512)),
    *(_row(type, 1, (9216, 2560)) for type in ("Q6_K", "IQ4_XS", "BF16")),
)


class Moe(Case):
    """A layer of Qwen3.5-35B-A3B. Calls take turns with inputs, and so with experts."""

    matrix = True

    def __init__(self, dev, rows, experts=256, k=8, width=2048, hidden=512):
        super().__init__(dev)
        self.k, self.router = k, self._weight("F32", (experts, width))
        shapes = (hidden, width), (hidden, width), (width, hidden)
        self.blocks = [self._blocks("Q4_K", (experts, *shape)) for shape in shapes]
        self.inputs = self.rng.standard_normal((-(-32 // rows), rows, width), np.float32)
        logits = reference.linear(self.inputs, self.router)
        self.chosen = np.argsort(-logits, axis=-1)[..., :k]
        self.footprint = sum(blocks.nbytes for blocks in self.blocks)
        visited = np.mean([len(np.unique(chosen)) for chosen in self.chosen])
        self.bytes = self.router.nbytes + int(visited / experts * self.footprint)

    def _blocks(self, type, shape):
        return random_blocks(self.rng, type, shape, shape[-1] ** -0.5)

    def _weight(self, type, shape):
        return ops.Weight.from_gguf(self._blocks(type, shape), type, device=self.dev)

    def metalrt(self):
        def pack(experts):
            return [ops.Weight.from_gguf(b[experts], "Q4_K", device=self.dev) for b in self.blocks]

        weights, inputs = pack(slice(None)), [self.put(x) for x in self.inputs]
        out = self.put(self.inputs[0])

        def call():
            for x in inputs:
                ops.moe(x, self.router, *weights, k=self.k, out=out)

        def verify():
            call()
            chosen = self.chosen[-1, 0]
            router = self.router.dequantize()[chosen]
            expected = reference.moe(self.inputs[-1, 0], router, *pack(chosen), k=self.k)
            assert_close(out[0], expected, 2e-2)

        return Timed(call, verify, calls=len(inputs))


test_moe = compare(
    Moe, *(Row(f"Experts, {rows} x 2048", {"rows": rows}, {}, {}, {}) for rows in (1, 8, 512))
)

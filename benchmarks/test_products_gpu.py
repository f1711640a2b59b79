"""The four products of a Qwen3.5 layer on a GPU, fused as a model calls them."""

import math

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import ops, reference
from metalrt.ops._linear.cases import random_blocks

_FOOTPRINT = 200 << 20  # of the copies that calls take in turn, so that no cache holds them
# The width of the residual stream, of a Gated DeltaNet layer's values, and of the feed-forward.
_MODELS = {"0.8B": (1024, 2048, 3584), "4B": (2560, 4096, 9216), "27B": (5120, 6144, 17408)}
# The types of the joined inputs (qkv, z, and the gates), and of the last product.
_TYPES = {"Q4_K": ("Q4_K",) * 4, "mixed": ("Q5_K", "Q4_K", "F32", "Q6_K")}


class Layer(Case):
    matrix = True

    def __init__(self, dev, model, types, rows):
        super().__init__(dev)
        width, self.values, hidden = _MODELS[model]
        *inputs, last = _TYPES[types]
        sizes = 4096 + self.values, self.values, self.values // 64
        self.weights = [
            ops.Weight.join(map(self._weight, inputs, sizes, [width] * 3)),
            self._weight("Q4_K", width, self.values),
            self._weight("Q4_K", hidden, width),
            self._weight("Q4_K", hidden, width),
            self._weight(last, width, hidden),
        ]
        self.x = self.rng.standard_normal((rows, width), np.float32)
        self.norm = self.rng.uniform(0.5, 1.5, width).astype(np.float32)
        self.bytes = sum(weight.nbytes for weight in self.weights)
        self.flops = 2 * rows * sum(math.prod(weight.shape) for weight in self.weights)
        self.copies = -(-_FOOTPRINT // self.bytes) if rows <= 32 else 1
        self.footprint = self.copies * self.bytes

    def _weight(self, type, rows, width):
        blocks = random_blocks(self.rng, type, (rows, width), width**-0.5)
        return ops.Weight.from_gguf(blocks, type, device=self.dev)

    def _layer(self, module, x, norm, weights, out=None):
        """The first of the joined results stand in for the mixer's."""
        inputs, output, gate, up, down = weights
        mixed = module.linear(x, inputs, norm=norm)[:, : self.values]
        x = module.linear(mixed, output, residual=x)
        return module.mlp(x, gate, up, down, norm=norm, residual=x, out=out)

    def metalrt(self):
        copies = [[ops.Weight.join([w]) for w in self.weights] for _ in range(self.copies)]
        x, norm = self.put(self.x), self.put(self.norm)

        def call():
            for weights in copies:
                self._layer(ops, x, norm, weights, out=x)

        def verify():
            expected = self._layer(reference, self.x[-1:], self.norm, self.weights)
            assert_close(self._layer(ops, x, norm, self.weights)[-1:], expected, 2e-2)

        return Timed(call, verify, calls=self.copies)


def _row(model, types, rows):
    shape = {"model": model, "types": types, "rows": rows}
    return Row(f"A layer's products, {model} {types}, {rows} rows", shape, cuda={}, metal={})


test_layer = compare(
    Layer,
    *(_row(model, "Q4_K", rows) for model in _MODELS for rows in (1, 8, 512)),
    *(_row("4B", "Q4_K", rows) for rows in (3, 12, 24, 40, 100, 2048)),
    *(_row("4B", "mixed", rows) for rows in (1, 8, 32)),
)

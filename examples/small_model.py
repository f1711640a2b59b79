"""A small language model of Gated DeltaNet layers, and a drafter for it, for serve.py.

The weights are random, so the tokens mean nothing. The next token depends mostly on the last one,
which the drafter knows, and partly on the layers' memory of all before it, which it does not.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

import metalrt
from metalrt import Batch, Buffer, ops

VOCABULARY, WIDTH, LAYERS = 256, 32, 2
KEY_HEADS, VALUE_HEADS, HEAD, TAPS = 1, 2, 32, 4
VALUES = VALUE_HEADS * HEAD
CHANNELS = 2 * KEY_HEADS * HEAD + VALUES

SHADERS = """
#include <metal_stdlib>
using namespace metal;

struct Sizes {
    uint count;  // of the outputs, in all
    uint width;  // of a row of them
    uint depth;  // of a row of inputs; for `embed`, the distance between tokens
    uint add;    // to what the output holds
};

kernel void embed(const device int *tokens [[buffer(0)]], const device float *table [[buffer(1)]],
                  device float *y [[buffer(2)]], constant Sizes &n [[buffer(3)]],
                  uint i [[thread_position_in_grid]]) {
    if (i < n.count)
        y[i] = table[uint(max(tokens[i / n.width * n.depth], 0)) * n.width + i % n.width];
}

kernel void project(const device float *x [[buffer(0)]], const device float *weight [[buffer(1)]],
                    device float *y [[buffer(2)]], constant Sizes &n [[buffer(3)]],
                    uint i [[thread_position_in_grid]]) {
    if (i >= n.count)
        return;
    float sum = n.add ? y[i] : 0.0f;
    for (uint k = 0; k < n.depth; ++k)
        sum = fma(x[i / n.width * n.depth + k], weight[k * n.width + i % n.width], sum);
    y[i] = sum;
}
"""


class Shaders:
    """What metalrt has no op for, as kernels of our own. They queue, and can be captured."""

    THREADS = 128

    def __init__(self, dev: metalrt.Device) -> None:
        library = dev.compile(SHADERS)
        self.dev = dev
        self.pipelines = {name: library.pipeline(name) for name in ("embed", "project")}

    def embed(self, tokens: Buffer, table: Buffer, y: Buffer) -> None:
        self._run("embed", tokens, table, y, tokens.strides[0] // 4)

    def project(self, x: Buffer, weight: Buffer, y: Buffer, add: bool = False) -> None:
        self._run("project", x, weight, y, len(weight), add)

    def _run(
        self, name: str, x: Buffer, matrix: Buffer, y: Buffer, depth: int, add: bool = False
    ) -> None:
        sizes = struct.pack("4I", y.size, matrix.shape[1], depth, add)
        groups = math.ceil(y.size / self.THREADS)
        with self.dev.encoder() as encoder:
            encoder.dispatch(
                self.pipelines[name],
                [x, matrix, y, sizes],
                groups=(groups,),
                threads=(self.THREADS,),
                writes=[y],
            )


class HostMath:
    """The same on the CPU device, which compiles no shaders, and whose work never has to wait."""

    def embed(self, tokens: Buffer, table: Buffer, y: Buffer) -> None:
        y.numpy()[...] = table.numpy()[np.maximum(tokens.numpy(), 0)].reshape(y.shape)

    def project(self, x: Buffer, weight: Buffer, y: Buffer, add: bool = False) -> None:
        # In float64, so that a row's result does not depend on how BLAS splits the batch.
        product = x.numpy().reshape(-1, len(weight)).astype(np.float64) @ weight.numpy()
        y.numpy()[...] = product.reshape(y.shape) + (y.numpy() if add else 0)


class Layer(NamedTuple):
    inward: Buffer  # [WIDTH, qkv | z | a | b]
    weights: ops.GDNWeights
    outward: Buffer  # [VALUES, WIDTH]
    conv_state: Buffer
    state: Buffer


class Model:
    """The target and its drafter, with state for `slots` sequences."""

    def __init__(self, dev: metalrt.Device, slots: int, rows: int) -> None:
        self.dev = dev
        self.storage = "private" if dev.kind == "cuda" else "shared"
        self.math = HostMath() if dev.kind == "cpu" else Shaders(dev)
        rng = np.random.default_rng(0)
        embedding = rng.standard_normal((VOCABULARY, WIDTH))
        head = rng.standard_normal((WIDTH, VOCABULARY)) * 3 / WIDTH**0.5
        self.embedding, self.head = self.array(embedding), self.array(head)
        self.layers = [self._layer(rng, slots) for _ in range(LAYERS)]

        # Like DFlash 2, the drafter guesses every position from the anchor alone: here, by the
        # chances that the model without its layers gives after p steps. The codebooks, which
        # factorise that model's logits, then tie each guess to the one before it.
        step = np.exp(embedding @ head)
        step /= step.sum(-1, keepdims=True)
        chances = np.stack([np.linalg.matrix_power(step, p) for p in range(rows)], axis=1)
        self.guesses = self.array(0.1 * np.log(chances + 1e-30).reshape(VOCABULARY, -1))
        self.codebooks = self.embedding, self.array(head.T)
        self.hidden = self.array(np.ones((slots, rows, WIDTH)))

    def array(self, data: np.ndarray, dtype: str = "float32") -> Buffer:
        return self.dev.array(data, dtype, storage=self.storage)

    def empty(self, *shape: int, dtype: str = "float32") -> Buffer:
        return self.dev.empty(shape, dtype, storage=self.storage)

    def _layer(self, rng: np.random.Generator, slots: int) -> Layer:
        def normal(*shape: int, scale: float) -> Buffer:
            return self.array(rng.standard_normal(shape) * scale)

        weights = ops.GDNWeights(
            conv=normal(CHANNELS, TAPS, scale=0.5),
            a_log=self.array(np.full(VALUE_HEADS, -2.0)),
            dt_bias=normal(VALUE_HEADS, scale=1.0),
            norm=self.array(np.ones(HEAD)),
        )
        return Layer(
            normal(WIDTH, CHANNELS + VALUES + 2 * VALUE_HEADS, scale=WIDTH**-0.5),
            weights,
            normal(VALUES, WIDTH, scale=0.4 * VALUES**-0.5),
            self.empty(slots, CHANNELS, TAPS - 1),  # a sequence's first call marks its slot `fresh`
            self.empty(slots, VALUE_HEADS, HEAD, HEAD),
        )

    def guess(self, anchors: Buffer) -> Buffer:
        """The drafter's logits, [L, R, VOCABULARY]."""
        logits = self.empty(*self.hidden.shape[:2], VOCABULARY)
        self.math.embed(anchors, self.guesses, logits)
        return logits

    def forward(self, tokens: Buffer, batch: Batch) -> tuple[Buffer, list[Buffer]]:
        """The last hidden state of [B, T] tokens, and each layer's inputs, for `commit`."""
        x = self.empty(*tokens.shape, WIDTH)
        self.math.embed(tokens.reshape(-1), self.embedding, x)
        inputs = [self.empty(*tokens.shape, layer.inward.shape[1]) for layer in self.layers]
        for layer, projected in zip(self.layers, inputs, strict=True):
            self.math.project(x, layer.inward, projected)
            self.math.project(self._mix(layer, projected, batch), layer.outward, x, add=True)
        return x, inputs

    def logits(self, x: Buffer) -> Buffer:
        logits = self.empty(*x.shape[:2], VOCABULARY)
        self.math.project(x, self.head, logits)
        return logits

    def commit(self, inputs: list[Buffer], batch: Batch) -> None:
        """Advances the states over the first `batch.keep` tokens of an earlier `forward`."""
        for layer, projected in zip(self.layers, inputs, strict=True):
            self._mix(layer, projected, batch, outputs=False)

    def _mix(self, layer: Layer, projected: Buffer, batch: Batch, outputs: bool = True) -> Buffer:
        gates = CHANNELS + VALUES
        return ops.gdn_layer(
            projected[..., :CHANNELS],
            projected[..., CHANNELS:gates].reshape(*projected.shape[:2], VALUE_HEADS, HEAD),
            projected[..., gates : gates + VALUE_HEADS],
            projected[..., gates + VALUE_HEADS :],
            layer.weights,
            layer.conv_state,
            layer.state,
            batch=batch,
            outputs=outputs,
        )

"""`metalrt demo`: prefill and decode through the Gated DeltaNet layers of Qwen3.5-4B's shape.

The weights and activations are random, and there are no projections. One output channel of each
head is the next layer's `b`, so that each layer waits for the one before, as in a model.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metalrt import ops, reference
from metalrt._cases import map_arrays, relative_error
from metalrt._core.buffer import Buffer
from metalrt._device import Device

_KEY_HEADS, _HEADS, _DIM, _TAPS = 16, 32, 128, 4
_CHANNELS = (2 * _KEY_HEADS + _HEADS) * _DIM
_DTYPE = "bfloat16"
_PREFILL_TOLERANCE, _DECODE_TOLERANCE = 1e-2, 5e-3


class _Layer(NamedTuple):
    weights: ops.GDNWeights
    conv_state: Buffer
    state: Buffer


class _Inputs(NamedTuple):
    qkv: Buffer
    z: Buffer
    a: Buffer
    b: Buffer

    @classmethod
    def split(cls, projection: Buffer) -> "_Inputs":
        """Views of one [1, T, width] projection."""
        z, a, b = _CHANNELS, _CHANNELS + _HEADS * _DIM, _CHANNELS + _HEADS * (_DIM + 1)
        gate = projection[..., z:a].reshape(1, -1, _HEADS, _DIM)
        return cls(projection[..., :z], gate, projection[..., a:b], projection[..., b:])


class _Model:
    def __init__(self, dev: Device, layers: int) -> None:
        self.dev = dev
        # On a discrete card, shared memory lies across the bus.
        self.storage = "private" if dev.kind == "cuda" else "shared"
        self._rng = np.random.default_rng(0)
        self.layers = [self._layer() for _ in range(layers)]

    def _random(self, *shape: int, mean: float = 0, spread: float = 1) -> Buffer:
        values = mean + spread * self._rng.standard_normal(shape, np.float32)
        return self.dev.array(values, _DTYPE, storage=self.storage)

    def _layer(self) -> _Layer:
        weights = ops.GDNWeights(
            conv=self._random(_CHANNELS, _TAPS, spread=0.5),
            a_log=self._random(_HEADS, mean=-2),
            dt_bias=self._random(_HEADS),
            norm=self._random(_DIM, mean=1, spread=0.1),
        )
        conv_state = self.dev.zeros((1, _CHANNELS, _TAPS), _DTYPE, storage=self.storage)
        state = self.dev.zeros((1, _HEADS, _DIM, _DIM), storage=self.storage)
        return _Layer(weights, conv_state, state)

    def projection(self, tokens: int) -> Buffer:
        return self._random(1, tokens, _CHANNELS + _HEADS * (_DIM + 2))

    def reset(self) -> None:
        for layer in self.layers:
            layer.conv_state.copy_from(0)
            layer.state.copy_from(0)
        self.dev.synchronize()

    def forward(self, inputs: _Inputs) -> list[Buffer]:
        qkv, z, a, b = inputs
        outputs = []
        for layer in self.layers:
            outputs.append(ops.gdn_layer(qkv, z, a, b, *layer))
            b = outputs[-1][..., 0]
        return outputs

    def snapshot(self, indices: Sequence[int]) -> dict[int, tuple[Any, ...]]:
        return {i: map_arrays(np.array, tuple(self.layers[i])) for i in indices}

    def error(
        self, before: dict[int, tuple[Any, ...]], inputs: _Inputs, outputs: list[Buffer]
    ) -> float:
        """The worst relative error of the layers in a snapshot, taken before `forward`."""
        qkv, z, a, first_b = map(np.array, inputs)
        errors = []
        for i, (weights, conv_state, state) in before.items():
            b = np.array(outputs[i - 1][..., 0]) if i else first_b
            expected = reference.gdn_layer(qkv, z, a, b, weights, conv_state, state)
            errors.append(relative_error(np.array(outputs[i]), np.array(expected)))
            errors.append(relative_error(np.array(self.layers[i].state), state))
        return max(errors)


def _prefill(model: _Model, tokens: int) -> tuple[float, float]:
    """The error of the first and last layers, and the seconds per token."""
    inputs = _Inputs.split(model.projection(tokens))
    before = model.snapshot((0, len(model.layers) - 1))
    error = model.error(before, inputs, model.forward(inputs))
    model.reset()
    start = time.perf_counter()
    model.forward(inputs)
    model.dev.synchronize()
    return error, (time.perf_counter() - start) / tokens


def _decode(model: _Model, tokens: int) -> tuple[float, float]:
    """The error of every layer in the first step, and the seconds per token."""
    stream, token = model.projection(tokens), model.projection(1)
    inputs = _Inputs.split(token)
    with model.dev.capture() as step:
        outputs = model.forward(inputs)
    before = model.snapshot(range(len(model.layers)))
    step.replay()
    error = model.error(before, inputs, outputs)

    start = time.perf_counter()
    for position in range(tokens):
        token.copy_from(stream[:, position : position + 1])
        step.replay()
    model.dev.synchronize()
    return error, (time.perf_counter() - start) / tokens


def demo(dev: Device, layers: int, prefill: int, decode: int) -> bool:
    """Prints the results, and returns whether they matched the reference."""
    detail = "instruction set" if dev.kind == "cpu" else "architecture"
    print(f"device: {dev.kind} ({dev.name})\n{detail}: {dev.architecture}")
    print(
        f"model: {layers} Gated DeltaNet layers of Qwen3.5-4B's shape, without their projections; "
        f"random {_DTYPE} weights",
        flush=True,
    )
    model = _Model(dev, layers)
    for name, run, tokens, tolerance in (
        ("prefill", _prefill, prefill, _PREFILL_TOLERANCE),
        ("decode", _decode, decode, _DECODE_TOLERANCE),
    ):
        error, seconds = run(model, tokens)
        if error > tolerance:
            print(f"{name}: FAILED, error {error:.1e} is over {tolerance:g}; run `metalrt doctor`")
            return False
        print(
            f"{name}: {tokens} tokens, {seconds * 1e3:.3g} ms per token; "
            f"matches the float64 reference (error {error:.1e})",
            flush=True,
        )
    return True

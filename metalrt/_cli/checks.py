"""Checks of a whole model, for `demo` and `doctor`."""

import math
from typing import cast

import numpy as np

from metalrt import Buffer, models, reference
from metalrt._cases import map_arrays, relative_error
from metalrt._cli.runs import random_tokens
from metalrt.models._architectures.llama import MLP, Attention, Transformer
from metalrt.models._architectures.qwen3_5 import GatedDeltaNet
from metalrt.models._context import BareCaches
from metalrt.models._network import Network

# The bounds of `swiglu` and of two products, which may round their inputs to 8 bits.
LAYER_TOLERANCE = 4e-2
_PREFILL = 40  # enough rows for the kernels of a long prompt
_TAIL = 8


def model_tolerance(network: Network) -> float:
    """The layers' roundings are independent."""
    return LAYER_TOLERANCE * math.sqrt(network.depth)


def decoding_error(
    sequence: models.Sequence, generated: int, judge: models.Sequence, tolerance: float
) -> float:
    """How far a sequence that ends in greedy tokens is from a judge that is fed those tokens.

    It is the relative error of the next logits, or infinite if one of the last tokens was not the
    judge's best or a near tie. The judge may hold the first tokens already.
    """
    logits = sequence.feed([0])
    tokens, tail = sequence.tokens, min(generated, _TAIL)
    if head := tokens[len(judge.tokens) : -tail - 2]:
        judge.feed(head)
    expected = judge.feed(tokens[-tail - 2 :], all_logits=True)
    for token, row in zip(tokens[-tail - 1 : -1], expected[:tail], strict=True):
        if row.max() - row[token] > 4 * tolerance * row.std():
            return np.inf
    return relative_error(logits, expected[-1])


def layer_errors(network: Network) -> tuple[float, float]:
    """The first layer of each kind against the float64 twins, in a prefill and in the next step."""
    assert isinstance(network, Transformer)
    tokens, bare = (
        random_tokens(network, _PREFILL + 1),
        BareCaches(network.device, network.caches, _PREFILL + 1),
    )
    kinds = [type(mixer) for mixer, _ in network.layers]
    chosen = {kinds.index(kind) for kind in kinds}
    streams = {-1: [np.array(network.embed(bare.ints([tokens])))]}

    def tap(layer: int, x: Buffer) -> None:
        if {layer, layer + 1} & chosen:
            streams.setdefault(layer, []).append(np.array(x))

    network.forward(bare.ints([tokens[:-1]]), bare.at(0, tap=tap))
    network.forward(bare.ints([tokens[-1:]]), bare.at(_PREFILL, tap=tap))
    errors = []
    for layer in chosen:
        x, y = (np.concatenate(streams[i], axis=1, dtype=np.float64) for i in (layer - 1, layer))
        mixer, mlp = network.layers[layer]
        assert isinstance(mixer, Attention | GatedDeltaNet) and isinstance(mlp, MLP)
        mixed = _twin_attention(mixer, x) if isinstance(mixer, Attention) else _twin_delta(mixer, x)
        # What the layer adds is compared, since the residual stream would hide its errors.
        added, expected = y - x, mixed + _twin_mlp(mlp, x + mixed)
        errors.append([relative_error(added[0, i], expected[0, i]) for i in (slice(-1), -1)])
    prefill, step = np.max(errors, axis=0)
    return prefill, step


def _twin_attention(layer: Attention, x: np.ndarray) -> np.ndarray:
    rows, rope = x.shape[:2], map_arrays(np.array, layer.rope)
    heads = reference.linear(x, layer.qkv, norm=np.array(layer.norm), eps=layer.eps)
    q, k, v, gate = layer.split(cast(Buffer, heads.reshape(*rows, -1, layer.head_size)))
    keys, values = np.zeros(k.shape), np.zeros(v.shape)
    y = reference.attention(q, k, v, keys, values, [0], rope=rope, gate=gate)
    return reference.linear(np.asarray(y).reshape(*rows, -1), layer.out)


def _twin_delta(layer: GatedDeltaNet, x: np.ndarray) -> np.ndarray:
    rows, weights, heads = x.shape[:2], map_arrays(np.array, layer.weights), layer.state_shape[0]
    projected = reference.linear(x, layer.inputs, norm=np.array(layer.norm), eps=layer.eps)
    qkv, z, b, a = np.split(projected, [weights.conv.shape[0], -2 * heads, -heads], axis=2)
    conv, state = np.zeros((1, *weights.conv.shape)), np.zeros((1, *layer.state_shape))
    y = reference.gdn_layer(qkv, z.reshape(*rows, heads, -1), a, b, weights, conv, state)
    return reference.linear(np.asarray(y).reshape(*rows, -1), layer.out)


def _twin_mlp(layer: MLP, x: np.ndarray) -> np.ndarray:
    hidden = reference.swiglu(x, layer.gate, layer.up, norm=np.array(layer.norm), eps=layer.eps)
    return reference.linear(hidden, layer.down)

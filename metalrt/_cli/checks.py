"""Checks of a whole model, for `demo` and `doctor`."""

import math
from collections.abc import Callable, Sequence
from typing import Unpack, cast

import numpy as np

from metalrt import Buffer, models, reference
from metalrt._cases import relative_error
from metalrt._cli.runs import random_tokens
from metalrt.models._context import AttentionOptions, BareCaches, Context, Paged, State
from metalrt.models._layers import Transformer
from metalrt.models._network import Network

# The bounds of `swiglu` and of two products, which may round their inputs to 8 bits.
LAYER_TOLERANCE = 4e-2
_PREFILL = 150  # rows for the kernels of a long prompt, and keys on more than two pages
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
    """A sublayer of each kind against itself in float64, in a prefill and in the next step.

    What each adds is compared alone, since the residual stream or an MLP would hide its errors.
    """
    assert isinstance(network, Transformer)
    halves = (x for block in reversed(network.blocks) for x in block.sublayers)
    kinds = {type(getattr(x, "inner", x)): x for x in halves}  # some only wrap another
    caches = [cache for sublayer in kinds.values() for cache in sublayer.caches]
    bare = BareCaches(network.device, caches, _PREFILL + 1)
    x = network.embed(bare.ints([random_tokens(network, _PREFILL + 1)]))
    wide, errors = np.array(x, np.float64), []
    for sublayer in kinds.values():
        exact = cast(Buffer, wide)
        expected = np.asarray(sublayer(exact, cast(Context, _Float64Context()), exact)) - wide
        for part in slice(0, _PREFILL), slice(_PREFILL, None):
            y = sublayer(x[:, part], bare.at(part.start), x[:, part])
            errors.append(relative_error(np.array(y) - wide[:, part], expected[:, part]))
    return max(errors[::2]), max(errors[1::2])


class _Float64Context:
    """Stands for a `Context` when a layer runs one whole sequence, as NumPy arrays."""

    method = "auto"

    def attend(
        self,
        q: np.ndarray,
        k: np.ndarray,
        v: np.ndarray,
        keys: Paged,
        values: Paged,
        **options: Unpack[AttentionOptions],
    ) -> np.ndarray | None:
        options.setdefault("window", keys.window)
        return reference.attention(q, k, v, np.zeros(k.shape), np.zeros(v.shape), [0], **options)

    def recur(
        self, op: Callable[..., np.ndarray], inputs: Sequence[np.ndarray], states: Sequence[State]
    ) -> np.ndarray:
        return op(*inputs, *(np.zeros((1, *x.shape)) for x in states), batch=None, outputs=True)

"""Sample calls of the Gated DeltaNet ops."""

import itertools
from collections.abc import Iterator

import numpy as np

from metalrt._batch import Batch
from metalrt._cases import Case
from metalrt._dtypes import FLOATS
from metalrt.ops._gdn.inputs import Heads, conv_inputs, layer_inputs, rule_inputs, transposed

_USUAL = Heads(1, 2, 128, 128)
_NARROW = Heads(2, 4, 64, 32)
_ODD = Heads(1, 2, 21, 35)
_WIDE = Heads(1, 1, 256, 8)


def _tolerance(dtype: str, sixteen_bit: float = 5e-3) -> float:
    return 1e-5 if dtype == "float32" else sixteen_bit


def _mixed_batch() -> Batch:
    """A decode step, a prefill from zero, padding, and a window of which two tokens are kept."""
    offsets, slots = np.array([0, 1, 71, 73, 78], np.int32), np.array([2, 0, -1, 3], np.int32)
    return Batch(offsets=offsets, slots=slots, fresh=[0, 1, 0, 0], keep=[1, 70, 0, 2])


def _gating_cases(rng: np.random.Generator, dtype: str) -> Iterator[Case]:
    _, _, a, b, weights, _, _ = layer_inputs(rng, (2, 3), Heads(1, 11, 1, 1), dtype)
    yield Case("gdn_gating", dtype, (a, b, weights.a_log, weights.dt_bias))
    yield Case("compute_g_beta", dtype, (a, b, weights.dt_bias, -np.exp(np.asarray(weights.a_log))))


def _conv_cases(rng: np.random.Generator, dtype: str) -> Iterator[Case]:
    limit = _tolerance(dtype)
    yield Case("causal_conv1d", f"step, {dtype}", conv_inputs(rng, (2, 1, 40), dtype), {}, limit)
    x, weight, state = conv_inputs(rng, (1, 80, 40), dtype, history=3, slots=4)
    options = {"batch": _mixed_batch(), "bias": weight[:, 0].copy()}
    yield Case("causal_conv1d", f"mixed, {dtype}", (x, weight, transposed(state)), options, limit)
    x, weight, state = conv_inputs(rng, (1, 37, 5), dtype, width=3)
    yield Case("causal_conv1d", f"odd, {dtype}", (x, weight, state.copy()), {}, limit)
    yield Case("causal_conv1d", f"by channel, {dtype}", (transposed(x), weight, state), {}, limit)
    yield Case(
        "causal_conv1d", f"wide, {dtype}", conv_inputs(rng, (1, 9, 5), dtype, width=6), {}, limit
    )


def _stepping_shapes(dtype: str) -> Iterator[tuple[Heads, int, bool]]:
    """Heads, tokens, and whether the states are transposed views.

    Each adds a kernel to compile, so only bfloat16, the models' usual type, has them all.
    """
    if dtype == "bfloat16":
        yield from itertools.product((_USUAL,), (1, 3), (False, True))
        yield from ((_ODD, 1, False), (_ODD, 1, True), (_ODD, 5, True), (_WIDE, 2, False))
    else:
        yield from ((_USUAL, 1, dtype == "float16"), (_ODD, 2, False))


def _recurrent_cases(rng: np.random.Generator, dtype: str) -> Iterator[Case]:
    limit = _tolerance(dtype)
    for heads, tokens, swapped in _stepping_shapes(dtype):
        label = f"T = {tokens}, K = {heads.key_dim}, {'[V, K]' if swapped else '[K, V]'}, {dtype}"
        view = transposed if swapped else np.asarray
        *inputs, state = rule_inputs(rng, (1, tokens), heads, dtype)
        yield Case("gated_delta_rule", label, (*inputs, view(state)), {"qk_l2norm": True}, limit)
        *layer, conv_state, state = layer_inputs(rng, (1, tokens), heads, dtype)
        yield Case("gdn_layer", label, (*layer, view(conv_state), view(state)), {}, limit)


def _mixed_cases(rng: np.random.Generator, dtype: str) -> Iterator[Case]:
    heads = _USUAL if dtype == "bfloat16" else _NARROW
    options = {"batch": _mixed_batch(), "head_map": "tiled"}
    for op, inputs in (("gated_delta_rule", rule_inputs), ("gdn_layer", layer_inputs)):
        arguments = inputs(rng, (1, 80), heads, dtype, slots=4)
        yield Case(op, f"mixed, {dtype}", arguments, options, _tolerance(dtype, 1e-2))


def _chunked_cases() -> Iterator[Case]:
    """One for each dtype. Between them they have every key width, so one panel and several."""
    rng = np.random.default_rng(0)
    options = {"method": "chunked", "qk_l2norm": True}
    packed = Batch(offsets=[0, 40, 43], keep=[7, 3])
    for dtype, heads, batch, tolerance in (
        ("bfloat16", Heads(1, 2, 128, 32), None, 1e-2),
        ("float16", Heads(1, 1, 144, 17), None, 1e-2),
        ("float32", Heads(1, 2, 24, 20), packed, 1e-5),
    ):
        arguments = rule_inputs(rng, (1, 43), heads, dtype, slots=2)
        label = f"chunked, {dtype}, K = {heads.key_dim}"
        yield Case("gated_delta_rule", label, arguments, {**options, "batch": batch}, tolerance)


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for family in (_gating_cases, _conv_cases, _recurrent_cases, _mixed_cases):
        for dtype in FLOATS:
            yield from family(rng, dtype)
    prefill = layer_inputs(rng, (1, 260), Heads(1, 1, 128, 32), "bfloat16")
    yield Case("gdn_layer", "prefill, bfloat16", prefill, {"method": "chunked"}, 1e-2)
    *inputs, conv_state, state = layer_inputs(rng, (9, 1), _USUAL, "bfloat16", history=3)
    for label, view, batch in (
        ("rows", transposed, None),
        ("slots", np.asarray, Batch(slots=range(8, -1, -1))),
    ):
        arguments = (*inputs, view(conv_state), view(state))
        yield Case("gdn_layer", f"step of 9 {label}, bfloat16", arguments, {"batch": batch}, 5e-3)
    yield from _chunked_cases()

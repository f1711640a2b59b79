"""Calls large enough to be shared among threads: their bits depend on the inputs alone."""

import functools
import itertools
import os
from unittest import mock

import numpy as np
import pytest

import metalrt
from metalrt import ops
from metalrt._cases import Case, measure
from metalrt.ops._gdn.inputs import Heads, conv_inputs, layer_inputs, rule_inputs, transposed
from tests.support.arrays import FLOATS, assert_same_bits, normal
from tests.support.instruction_sets import SETS

# A prefill, a window that is partly kept, padding, and steps, one of them from a fresh slot.
_MIXED = {
    "offsets": [0, 41, 49, 51, 52, 53],
    "slots": [4, 0, -1, 2, 1],
    "fresh": [0, 0, 0, 1, 0],
    "keep": [19, 3, 0, 1, 1],
}


@functools.cache
def _device(isa, threads):
    with mock.patch.dict(os.environ, METALRT_ISA=isa, METALRT_NUM_THREADS=str(threads)):
        return metalrt.Device("cpu")


def _rule(rng, tokens, heads, swapped=False, **options):
    *inputs, state = rule_inputs(rng, tokens, heads, slots=5)
    return "gated_delta_rule", (*inputs, transposed(state) if swapped else state), options


def _layer(rng, tokens, heads, history=4, **options):
    return "gdn_layer", layer_inputs(rng, tokens, heads, history=history, slots=5), options


def _conv(rng, shape, swapped=False, history=3):
    x, weight, state = conv_inputs(rng, shape, history=history)
    bias = normal(rng, shape[2])
    return "causal_conv1d", (transposed(x) if swapped else x, weight, state), {"bias": bias}


def _gating(rng):
    shapes = [(700, 33), (700, 33), 33, 33]
    return "gdn_gating", tuple(normal(rng, shape) for shape in shapes), {}


_CALLS = {
    "gating": _gating,
    "conv step": lambda rng: _conv(rng, (2, 1, 8191)),
    "conv step, S = W": lambda rng: _conv(rng, (2, 1, 4096), history=4),
    "conv in pieces": lambda rng: _conv(rng, (1, 701, 70)),
    "conv channel-major": lambda rng: _conv(rng, (2, 301, 203), swapped=True),
    "step": lambda rng: _rule(rng, (2, 1), Heads(4, 8, 128, 128)),
    "window, [V, K]": lambda rng: _rule(rng, (2, 3), Heads(2, 6, 128, 128), swapped=True),
    "mixed": lambda rng: _rule(rng, (1, 54), Heads(2, 8, 67, 99), batch=metalrt.Batch(**_MIXED)),
    "layer step": lambda rng: _layer(rng, (1, 1), Heads(2, 16, 128, 128), head_map="tiled"),
    "layer mixed": lambda rng: _layer(
        rng, (1, 54), Heads(2, 8, 72, 40), history=3, batch=metalrt.Batch(**_MIXED)
    ),
}


@pytest.fixture(params=SETS)
def isa(request):
    return request.param


def _put(dev, array):
    """Keeps a swap of the last two axes."""
    if array.flags.c_contiguous:
        return dev.array(array)
    return dev.array(array.swapaxes(-1, -2)).swapaxes(-1, -2)


@pytest.mark.parametrize("name", _CALLS)
def test_every_thread_count_gives_the_same_bits(isa, name, rng):
    op, args, kwargs = _CALLS[name](rng)
    case = Case(op, name, args, kwargs)
    alone = functools.partial(_put, _device(isa, 1))
    assert measure(case, alone, np.array) <= case.tolerance
    expected = case.run(alone)
    for threads in (2, 3, 7, 16):
        results = case.run(functools.partial(_put, _device(isa, threads)))
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 4, 11])
def test_every_conv_layout_gives_the_same_bits(isa, dtype, width, rng):
    dev = _device(isa, 3)
    x, weight, state = conv_inputs(rng, (2, 211, 45), dtype, width=width)
    bias, results = dev.array(normal(rng, 45)), []
    for lay_x, lay_y in itertools.product((np.copy, transposed), repeat=2):
        arrays = [_put(dev, array) for array in (lay_x(x), weight, state)]
        results.append(ops.causal_conv1d(*arrays, bias=bias, out=_put(dev, lay_y(x))))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("axes", [(0, 1), (0, 2), (1, 2), (1, 1)])
def test_a_large_copy_is_exact(dtype, axes, rng):
    dev = _device("", 3)
    data = rng.integers(0, 256, (7, 301, 203)).astype(dtype)
    source = dev.array(data).swapaxes(*axes)
    target = dev.zeros(source.shape, dtype)
    target.copy_from(source)
    np.testing.assert_array_equal(target.numpy(), data.swapaxes(*axes))


def test_the_callers_flush_to_zero_mode_is_neither_used_nor_changed(isa):
    import torch

    dev, tiny = _device(isa, 3), np.float32(1e-40)
    x, weight = dev.array(np.full((1, 64, 4096), tiny)), dev.array(np.ones((4096, 1), np.float32))
    assert torch.set_flush_denormal(True)
    try:
        y = ops.causal_conv1d(x, weight, activation=None)
        still_flushing = (tiny * np.float32(2)).view(np.uint32) == 0
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    assert_same_bits(y, x)


@pytest.mark.parametrize("method", ["recurrent", "chunked"])
def test_a_decaying_state_reaches_zero_without_subnormals(isa, method, rng):
    dev = _device(isa, 3)
    q, k, v, g, beta, state = rule_inputs(rng, (1, 18), Heads(2, 4, 64, 64))
    arrays = [dev.array(x) for x in (q, k, v, np.full_like(g, -5), 0 * beta, state)]
    ops.gated_delta_rule(*arrays, method=method)  # by exp(-90), which is about 1e-39
    assert not arrays[-1].numpy().any()
    assert np.float32(1e-40) * np.float32(2) > 0

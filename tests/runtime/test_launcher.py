"""The plan cache, and the checks that it must never skip."""

import itertools
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import metalrt
from metalrt import ops
from metalrt._cases import all_cases
from metalrt._core import cache
from metalrt._op import Op
from metalrt._plan.layout import Layout
from metalrt._plan.overlap import overlaps_itself
from tests.support.runtime import assert_gates, counted, gating_inputs


def test_a_repeated_call_plans_nothing(dev, rng, monkeypatch):
    ops.topk(dev.zeros((2, 9)), 3, lengths=[1, 2])
    monkeypatch.setattr(Op, "plan", None)
    _, indices = ops.topk(dev.zeros((2, 9)), np.int64(3), lengths=[2, 9])
    assert indices.numpy().tolist() == [[0, 1, -1], [0, 1, 2]]


@pytest.mark.parametrize("make", [sys.intern, np.str_, lambda text: "".join(list(text))])
def test_a_string_option_finds_its_own_plan_whatever_its_object(make, monkeypatch):
    x, weight = np.full((1, 1, 2), -1, np.float32), np.ones((2, 1), np.float32)
    silu = ops.causal_conv1d(x, weight, activation=make("silu"))
    with pytest.raises(ValueError, match="activation must be one of"):
        ops.causal_conv1d(x, weight, activation=make("relu"))
    monkeypatch.setattr(Op, "plan", None)
    assert np.array_equal(ops.causal_conv1d(x, weight, activation=make("silu")), silu)
    np.testing.assert_allclose(silu, -1 / (1 + np.e), rtol=1e-5)


def test_the_cache_is_bounded_and_uses_its_room():
    dev = metalrt.Device("cpu")
    scores = dev.array(np.arange(2 * cache.CAPACITY, dtype=np.float32))
    for length in range(1, len(scores)):
        assert ops.topk(scores[:length], 1)[1].numpy()[0] == length - 1
        if length == 500:
            assert len(dev._queue.plans) == 500
    assert 0.9 * cache.CAPACITY < len(dev._queue.plans) <= cache.CAPACITY


@pytest.mark.parametrize("k", [True, 1.0, "1", [1], None, 2**64 + 1, np.float32(1)])
def test_an_equal_option_of_another_type_is_still_checked(k):
    scores = np.zeros(4, np.float32)
    ops.topk(scores, 1)
    with pytest.raises((TypeError, ValueError), match="topk: k must"):
        ops.topk(scores, k)


def test_a_cached_plan_still_checks_lists(dev):
    x, weight, state = dev.zeros((1, 1, 4)), dev.zeros((4, 2)), dev.zeros((3, 4, 1))
    ops.causal_conv1d(x, weight, state, batch=metalrt.Batch(slots=[2]))
    with pytest.raises(ValueError, match=r"causal_conv1d: .*slots must .*got 3"):
        ops.causal_conv1d(x, weight, state, batch=metalrt.Batch(slots=[3]))


def test_a_cached_plan_still_checks_writability(rng):
    inputs, out = gating_inputs(rng), np.zeros((2, 2, 8), np.float32)
    ops.gdn_gating(*inputs, out=tuple(out))
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"gdn_gating: out \(g\) must be writable"):
        ops.gdn_gating(*inputs, out=tuple(out))


def test_a_cached_plan_still_checks_overlap(dev, rng):
    inputs = list(map(dev.array, gating_inputs(rng)))
    g, beta = ops.gdn_gating(*inputs, out=(dev.zeros((2, 8)), dev.zeros((2, 8))))
    before = dev.counters
    with pytest.raises(ValueError, match=r"out \(beta\) is written, so it must not overlap b$"):
        ops.gdn_gating(*inputs, out=(g, inputs[1]))
    with pytest.raises(ValueError, match=r"must not overlap out \(beta\)"):
        ops.gdn_gating(*inputs, out=(beta, beta))
    assert counted(dev, before) == (0, 0, 0)


def test_interleaved_outputs_do_not_overlap(dev, rng):
    inputs = gating_inputs(rng)
    buffers, wide = list(map(dev.array, inputs)), dev.zeros((2, 20))
    assert_gates(ops.gdn_gating(*buffers, out=(wide[:, :8], wide[:, 8:16])), inputs)
    assert_gates(ops.gdn_gating(*buffers, out=(wide[:, 0:16:2], wide[:, 1:16:2])), inputs)
    with pytest.raises(ValueError, match="must not overlap"):
        ops.gdn_gating(*buffers, out=(wide[:, :8], wide[:, 4:12]))


def test_an_output_that_overlaps_itself_is_refused(rng):
    folded = as_strided(np.zeros(16, np.float32), (2, 8), (16, 4))
    with pytest.raises(ValueError, match=r"out \(g\) must not overlap itself"):
        ops.gdn_gating(*gating_inputs(rng), out=(folded, np.zeros((2, 8), np.float32)))


def test_self_overlap_is_decided_exactly(rng):
    answers = set()
    for _ in range(400):
        shape = tuple(rng.integers(2, 4, 3).tolist())
        strides = tuple(rng.integers(-30, 30, 3).tolist())
        starts = sorted(np.dot(index, strides) for index in itertools.product(*map(range, shape)))
        expected = bool((np.diff(starts) < 2).any())
        assert overlaps_itself(Layout("x", 0, shape, strides, "uint16")) == expected
        answers.add(expected)
    assert answers == {False, True}


@pytest.mark.parametrize(
    ("b", "error", "words"),
    [
        (None, TypeError, "b must be an array"),
        ([[0.0] * 8] * 2, TypeError, "b must be an array, got list"),
        (np.zeros((2, 8)), TypeError, "b must have a dtype among .* got float64"),
        (np.zeros((2, 8), ">f4"), TypeError, "b must have a dtype"),
        (np.zeros((2, 8), object), TypeError, "b must have a dtype"),
        (np.zeros((2, 8), np.int32), TypeError, "b must be float32 or .* got int32"),
        (np.zeros((1,) * 9, np.float32), ValueError, "b must have at most 8 axes"),
    ],
)
def test_an_error_names_the_op_and_the_argument(rng, b, error, words):
    a, _, a_log, dt_bias = gating_inputs(rng)
    with pytest.raises(error, match=f"^gdn_gating: {words}"):
        ops.gdn_gating(a, b, a_log, dt_bias)


@pytest.mark.parametrize("out", [np.zeros((2, 2, 8), np.float32), (None,), "ab"])
def test_out_must_be_shaped_like_the_result(rng, out):
    with pytest.raises(TypeError, match=r"out must be a tuple \(g, beta\)"):
        ops.gdn_gating(*gating_inputs(rng), out=out)


def test_devices_do_not_mix(gpu, rng):
    a, *rest = gating_inputs(rng)
    with pytest.raises(ValueError, match=r"gdn_gating: b must be on the device .* a NumPy array"):
        ops.gdn_gating(gpu.array(a), *rest)
    with pytest.raises(ValueError, match=r"gdn_gating: b must be on the device .* a Buffer on"):
        ops.gdn_gating(a, *map(gpu.array, rest))


def test_the_result_is_of_the_first_arguments_kind(rng):
    cpu, (a, *rest) = metalrt.device("cpu"), gating_inputs(rng)
    assert type(ops.gdn_gating(a, *map(cpu.array, rest))[0]) is np.ndarray
    assert type(ops.gdn_gating(cpu.array(a), *rest)[0]) is metalrt.Buffer


def test_a_result_too_large_for_memory_is_refused(rng):
    _, _, a_log, dt_bias = gating_inputs(rng)
    for rows in (2**44, 2**57):
        huge = np.broadcast_to(a_log, (rows, 8))
        with pytest.raises((MemoryError, ValueError)):
            ops.gdn_gating(huge, huge, a_log, dt_bias)


def test_every_op_finds_its_plan_again(monkeypatch):
    """An option that cannot be part of a key would be planned at every call, in silence."""
    cases = list(all_cases())
    for case in cases:
        case.run(np.asarray)
        with monkeypatch.context() as patch:
            patch.setattr(Op, "plan", lambda op, *_: pytest.fail(f"{op.name} was planned"))
            case.run(np.asarray)

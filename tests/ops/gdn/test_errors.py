"""Bad arguments are refused by name, and no state changes."""

import copy
import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from metalrt import Batch, ops
from tests.ops.gdn.support import OPS, Problem
from tests.support.arrays import assert_same_bits


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def assert_refused(rng, op, changes, error, message):
    """Changes a valid call with B = 2, T = 3 and two slots, which runs first to fill the cache."""
    problem = Problem.random(op, rng, (2, 3))
    function = getattr(ops, op)
    arguments = dict(zip(inspect.signature(function).parameters, problem.args, strict=False))
    function(**arguments)
    before = copy.deepcopy(problem.states)
    for name, change in changes.items():
        arguments[name] = change(arguments) if callable(change) else change
    with pytest.raises(error, match=f"{op}: .*{message}"):
        function(**arguments)
    for state, old in zip(problem.states, before, strict=True):
        assert_same_bits(state, old)


def weights(**changes):
    return {"weights": lambda call: dataclasses.replace(call["weights"], **changes)}


CONV = [
    ({"x": zeros(3, 40)}, ValueError, r"x must have shape \[B, T, C\]"),
    ({"x": zeros(2, 3, 40, dtype=np.int32)}, TypeError, "x must be float32 or"),
    ({"weight": zeros(4, 40)}, ValueError, r"weight must have shape \[C, W\] with C = 40"),
    ({"weight": zeros(40, 0)}, ValueError, "weight must have a width"),
    ({"bias": zeros(4)}, ValueError, "bias must have shape"),
    ({"state": zeros(2, 40, 2)}, ValueError, "state must hold S >= W - 1 = 3"),
    ({"state": zeros(2, 40, 4, dtype=np.float16)}, TypeError, "state must be float32 or have x's"),
    ({"state": zeros(2, 40, 8)[..., ::2]}, ValueError, "state must have a unit stride"),
    ({"activation": "relu"}, ValueError, "activation must be one of None, 'silu'"),
]
RULE = [
    ({"k": zeros(2, 3, 2, 20)}, ValueError, "k must have shape"),
    ({"v": zeros(2, 4, 4, 20)}, ValueError, "v must have shape"),
    ({"g": zeros(2, 3, 2)}, ValueError, "g must have shape"),
    ({"beta": zeros(2, 3)}, ValueError, "beta must have shape"),
    (dict.fromkeys("qk", zeros(2, 3, 3, 24)), ValueError, "v must have a multiple of q's 3 heads"),
    (dict.fromkeys("qk", zeros(2, 3, 0, 24)), ValueError, "v must have a multiple of q's 0 heads"),
    ({"state": zeros(2, 4, 20, 24)}, ValueError, r"state must have shape \[slots, Hv, K, V\]"),
    ({"state": zeros(2, 4, 24, 20, dtype=np.float16)}, TypeError, "state must be float32"),
    ({"state": None}, TypeError, "state must be an array"),
    (
        {**dict.fromkeys("qk", zeros(2, 3, 2, 257)), "state": zeros(2, 4, 257, 20)},
        ValueError,
        "state must have K in 1..256",
    ),
    ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ({"scale": "1"}, TypeError, "scale must be a number"),
    ({"qk_l2norm": "yes"}, ValueError, "qk_l2norm must be one of"),
    ({"head_map": "mixed"}, ValueError, "head_map must be one of 'grouped', 'tiled'"),
    ({"method": "fast"}, ValueError, "method must be one of 'auto'"),
]
LAYER = [
    ({"z": zeros(2, 3, 80)}, ValueError, "z must have shape"),
    ({"a": zeros(2, 3, 2)}, ValueError, "a must have shape"),
    ({"b": zeros(2, 1, 4)}, ValueError, "b must have shape"),
    ({"weights": (1, 2)}, TypeError, "weights must be a metalrt.ops.GDNWeights"),
    (weights(conv=zeros(175, 4)), ValueError, "conv must have shape"),
    (weights(a_log=zeros(2)), ValueError, "a_log must have shape"),
    (weights(dt_bias=zeros(2)), ValueError, "dt_bias must have shape"),
    (weights(norm=zeros(24)), ValueError, "norm must have shape"),
    (weights(eps=-1.0), ValueError, "eps must not be negative"),
    ({"conv_state": zeros(2, 176, 2)}, ValueError, "conv_state must hold"),
    ({"conv_state": zeros(3, 176, 4)}, ValueError, "state must have shape .* slots = 3"),
    ({"conv_state_out": zeros(2, 176, 3)}, ValueError, "conv_state_out must have shape"),
    ({"state": zeros(2, 4, 20, 20)}, ValueError, r"qkv must have C = 2 \* Hk \* K \+ Hv \* V"),
]
ANY = [
    ({"batch": {"keep": [0, 0]}}, TypeError, "batch must be a metalrt.Batch"),
    ({"batch": Batch(offsets=[0, 1, 3])}, ValueError, "must have B = 1"),
    ({"batch": Batch(offsets=zeros(0, dtype=np.int32))}, ValueError, "offsets must have shape"),
    ({"batch": Batch(lengths=[1])}, ValueError, r"lengths must have shape \[2\]"),
    ({"batch": Batch(lengths=[1, 4])}, ValueError, "lengths must be in 0..3"),
    ({"batch": Batch(keep=[4, 0])}, ValueError, "keep must be in 0..3"),
    ({"batch": Batch(slots=[0, 2])}, ValueError, "slots must be -1 or below 2"),
    ({"batch": Batch(fresh=zeros(2))}, TypeError, "fresh must be int32"),
    ({"batch": Batch(max_tokens=2)}, ValueError, "max_tokens must be at least T = 3"),
    ({"outputs": None}, ValueError, "outputs must be one of"),
    ({"outputs": False, "out": zeros(1)}, ValueError, "out must be None"),
    ({"out": zeros(1)}, ValueError, "must have shape"),
    ({"state_out": lambda call: call["state"][:1].copy()}, ValueError, "state_out must have shape"),
    ({"state_out": lambda call: call["state"][::-1]}, ValueError, "overlap"),
    ({"state": lambda call: as_strided(call["state"], writeable=False)}, ValueError, "writable"),
]
CASES = [
    *((op, *case) for op, cases in zip(OPS, (CONV, RULE, LAYER), strict=True) for case in cases),
    *((op, *case) for op in OPS for case in ANY),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), CASES)
def test_bad_arguments(rng, op, changes, error, message):
    assert_refused(rng, op, changes, error, message)


@pytest.mark.parametrize("op", OPS)
def test_lists_are_checked_against_the_arrays_on_every_call(rng, op):
    args = Problem.random(op, rng, (1, 6), slots=2).args
    getattr(ops, op)(*args, batch=Batch(offsets=[0, 3, 6]))
    with pytest.raises(ValueError, match=f"{op}: offsets must be in 0..6"):
        getattr(ops, op)(*args, batch=Batch(offsets=[0, 3, 7]))
    with pytest.raises(ValueError, match=f"{op}: state must have a slot for each of 3 sequences"):
        getattr(ops, op)(*args, batch=Batch(offsets=[0, 1, 2, 3]))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"offsets": []}, ValueError, r"offsets must have n \+ 1 entries"),
        ({"offsets": [0, 4, 3]}, ValueError, "offsets must not decrease, got 3 after 4"),
        ({"offsets": [-1, 4]}, ValueError, "offsets must be in 0.."),
        ({"offsets": [0, 2], "lengths": [3]}, ValueError, r"lengths\[0\] must be at most"),
        ({"lengths": [3, 3], "keep": [3, 4]}, ValueError, r"keep\[1\] must be at most"),
        ({"offsets": [0, 2], "slots": [0, 1]}, ValueError, "slots must have an entry for each"),
        ({"slots": [1, -1, -1, 1]}, ValueError, "slots must not repeat a live slot, got 1"),
        ({"slots": [0, 0], "keep": [0, 1]}, ValueError, "slots must not repeat"),
        ({"slots": [0, 0], "keep": [0, 0], "fresh": [1, 0]}, ValueError, "slots must not repeat"),
        ({"slots": [0, 0], "keep": np.zeros(2, np.int32)}, ValueError, "slots must not repeat"),
        ({"slots": [-2]}, ValueError, "slots must be in -1.."),
        ({"keep": [2**31]}, ValueError, "keep must be in 0.."),
        ({"keep": [1.0]}, TypeError, "keep must hold ints"),
        ({"slots": [[0]]}, TypeError, "slots must hold ints"),
        ({"keep": 1}, TypeError, "keep must be a list or an int32 array"),
        ({"max_tokens": -1}, ValueError, "max_tokens must be in 0.."),
        ({"max_tokens": 2.0}, TypeError, "max_tokens must be an int"),
        ({"offsets": [0, 5], "max_tokens": 4}, ValueError, "max_tokens must be at least"),
    ],
)
def test_a_batch_checks_its_lists_at_once(fields, error, message):
    with pytest.raises(error, match=f"Batch: {message}"):
        Batch(**fields)


def test_a_batch_is_frozen_and_keeps_its_own_copy_of_a_list():
    slots = [1, 0]
    batch = Batch(slots=slots)
    slots[0] = 0
    for same in (batch, pickle.loads(pickle.dumps(batch)), dataclasses.replace(batch, keep=[0, 0])):
        assert same.slots == (1, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        batch.slots = [0, 1]

import dataclasses
import inspect

import numpy as np
import pytest

import metalrt
from metalrt import Batch, ops, reference
from metalrt._cases import arrays_in, map_arrays, relative_error
from metalrt.ops._gdn.inputs import Heads, layer_inputs, rule_inputs
from tests.shaders.simulator.instantiations import METAL_TARGETS, planned
from tests.support.arrays import framework_cases

STATES = {"causal_conv1d": (2,), "gated_delta_rule": (5,), "gdn_layer": (5, 6)}
HEADS = Heads(1, 2, 128, 128)


def to_mlx(value):
    from metalrt.integrations._mlx.cpu import from_numpy

    return map_arrays(from_numpy, value)


def to_numpy(value):
    from metalrt.integrations._mlx.cpu import as_numpy

    return map_arrays(as_numpy, value)


def shifted(array):
    """A contiguous view that starts three elements into its buffer; the adapter plans for one."""
    import mlx.core as mx

    flat = mx.concatenate([mx.zeros(3, array.dtype), array.reshape(-1)])
    return flat[3:].reshape(array.shape)


def without_slots(case):
    """The case with a row of each state for each sequence, as MLX needs."""
    if case.op not in STATES:
        return case
    batch = case.kwargs.get("batch") or Batch()
    rows = len(case.args[0]) if batch.offsets is None else len(batch.offsets) - 1
    args = tuple(arg[:rows] if i in STATES[case.op] else arg for i, arg in enumerate(case.args))
    kwargs = case.kwargs | {"batch": dataclasses.replace(batch, slots=None)}
    return dataclasses.replace(case, args=args, kwargs=kwargs)


def distinct_cases():
    """One of the doctor's cases for each op, set of kernels, and set of optional arrays."""
    chosen = {}
    for case in framework_cases():
        names = frozenset(kernel.name for kernel in planned(case, METAL_TARGETS[0]))
        optional = frozenset(name for name, value in case.kwargs.items() if arrays_in(value))
        chosen[case.op, names, optional] = case
    return [without_slots(case) for case in chosen.values()]


def worst_error(op, result, args, kwargs):
    args, kwargs = map_arrays(np.copy, (args, kwargs))
    expected = getattr(reference, op)(*args, **kwargs)
    expected = arrays_in((expected, *(args[i] for i in STATES.get(op, ()))))
    pairs = zip(arrays_in(to_numpy(result)), expected, strict=True)
    return max(relative_error(got, wanted) for got, wanted in pairs)


def test_every_op_is_offered_without_out(mlx_ops):
    functions = {case.op for case in framework_cases()}
    assert sorted(mlx_ops.__all__) == sorted([*functions, "patch", "unpatch"])
    for name in functions:
        ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (mlx_ops, ops))
        assert list(ours) == [key for key in theirs if not key.endswith("out")]


@pytest.mark.parametrize("case", distinct_cases(), ids=str)
def test_results_and_new_states_match_the_reference(route, mx, mlx_ops, case):
    args, kwargs = to_mlx((case.args, case.kwargs))
    result = getattr(mlx_ops, case.op)(*args, **kwargs)
    assert all(isinstance(array, mx.array) for array in arrays_in(result))
    assert worst_error(case.op, result, case.args, case.kwargs) <= case.tolerance
    for after, before in zip(arrays_in(to_numpy(args)), arrays_in(case.args), strict=True):
        assert after.tobytes() == before.tobytes()

    args, kwargs = map_arrays(shifted, (args, kwargs))
    result = getattr(mlx_ops, case.op)(*args, **kwargs)
    assert worst_error(case.op, result, case.args, case.kwargs) <= case.tolerance


@pytest.mark.linux
def test_nothing_is_evaluated(as_if_on_metal, mx, mlx_ops, monkeypatch):
    """MLX refuses to evaluate an array while it exports a function of it."""
    monkeypatch.setattr(mx, "contiguous", lambda array: array)  # which MLX cannot export
    for case in distinct_cases():

        def traced(*arrays, case=case):
            given = iter(arrays)
            args, kwargs = map_arrays(lambda _: next(given), (case.args, case.kwargs))
            return arrays_in(getattr(mlx_ops, case.op)(*args, **kwargs))

        events = []
        mx.export_function(events.append, traced, *arrays_in(to_mlx((case.args, case.kwargs))))
        assert any(event.get("name") == "CustomKernel" for event in events), case


def test_views_at_odd_addresses_and_strides(route, mx, mlx_ops, rng):
    def strided(array):
        return mx.stack([array, mx.zeros_like(array)], axis=-1)[..., 0]

    args = layer_inputs(rng, (1, 1), HEADS, "bfloat16")
    plain = arrays_in(to_numpy(mlx_ops.gdn_layer(*to_mlx(args))))
    for view in (shifted, strided):
        result = mlx_ops.gdn_layer(*map_arrays(view, to_mlx(args)))
        for got, wanted in zip(arrays_in(to_numpy(result)), plain, strict=True):
            assert got.tobytes() == wanted.tobytes()


@pytest.mark.linux
def test_a_decode_step_is_two_kernels_on_the_callers_own_memory(simulated, mlx_ops, rng):
    args = to_mlx(layer_inputs(rng, (1, 1), HEADS, "bfloat16"))
    mlx_ops.gdn_layer(*args)
    assert 1 <= len(simulated) <= 2
    bound = {buffer.ctypes.data for _, buffers in simulated for buffer in buffers}
    assert {array.ctypes.data for array in arrays_in(to_numpy(args))} <= bound


@pytest.mark.parametrize(
    ("shape", "batch"),
    [((2, 0), None), ((0, 3), None), ((2, 3), Batch(lengths=[0, 3], keep=[0, 0]))],
)
def test_a_state_that_does_not_advance_is_returned_as_it_was(route, mlx_ops, rng, shape, batch):
    args = rule_inputs(rng, shape, HEADS, "bfloat16")
    o, state = mlx_ops.gated_delta_rule(*to_mlx(args), batch=batch)
    assert o.shape == args[2].shape
    assert np.array_equal(to_numpy(state), args[-1])


def test_calls_that_differ_in_one_number_or_array_are_not_confused(route, mx, mlx_ops):
    scores = mx.array([[1.0, 2.0, 3.0, 4.0]])
    for length in (2, 3, [1], [4], mx.array([2]), mx.array([3]), 2):
        _, index = mlx_ops.topk(scores, 1, lengths=length)
        assert index.item() == np.array(length).item() - 1
    with pytest.raises(TypeError, match="k must be an int"):
        mlx_ops.topk(scores, 1.0, lengths=2)
    zeros, ones = mx.zeros(8), mx.ones(8)
    assert mlx_ops.gdn_gating(zeros, zeros, zeros, zeros)[1][0] == 0.5
    assert mlx_ops.gdn_gating(zeros, ones, zeros, zeros)[1][0] > 0.7


def test_absent_results_are_none(route, mx, mlx_ops, rng):
    args = rule_inputs(rng, (1, 1), HEADS, "bfloat16")
    nothing, state = mlx_ops.gated_delta_rule(*to_mlx(args), outputs=False)
    assert nothing is None
    assert mx.array_equal(state, mlx_ops.gated_delta_rule(*to_mlx(args))[1])
    y, nothing = mlx_ops.causal_conv1d(mx.ones((1, 3, 1)), mx.ones((1, 2)), activation=None)
    assert nothing is None
    assert y.flatten().tolist() == [1, 2, 2]


def test_bad_arguments_name_the_op_and_the_argument(route, mx, mlx_ops, rng):
    *inputs, state = to_mlx(rule_inputs(rng, (1, 1), HEADS, "float32"))
    with pytest.raises(ValueError, match="gated_delta_rule: batch must have no slots"):
        mlx_ops.gated_delta_rule(*inputs, state, batch=Batch(slots=[0]))
    with pytest.raises(ValueError, match="gated_delta_rule: state must have one row for each of 1"):
        mlx_ops.gated_delta_rule(*inputs, mx.concatenate([state, state]))
    with pytest.raises(TypeError, match="gated_delta_rule: state must be an MLX array"):
        mlx_ops.gated_delta_rule(*inputs, to_numpy(state))
    with pytest.raises(TypeError, match="topk: takes no out"):
        mlx_ops.topk(mx.ones((1, 4)), 2, out=(mx.ones((1, 2)), mx.ones((1, 2), mx.int32)))
    with pytest.raises(TypeError, match=r"topk: scores must .* got int16"):
        mlx_ops.topk(mx.ones((1, 4), mx.int16), 2)
    with pytest.raises(ValueError, match="gdn_gating: b must have shape"):
        mlx_ops.gdn_gating(mx.ones((1, 4)), mx.ones((1, 5)), mx.ones(4), mx.ones(4))
    with pytest.raises(ValueError, match=r"topk: lengths must be in 0\.\.4, got 5"):
        mlx_ops.topk(mx.ones((1, 4)), 2, lengths=[5])
    with pytest.raises(TypeError, match="topk: lengths must hold integers"):
        mlx_ops.topk(mx.ones((1, 4)), 2, lengths=[1.5])
    with pytest.raises(TypeError, match="topk: k must be an int"):
        mlx_ops.topk(mx.ones((1, 4)), [2])


@pytest.mark.parametrize("outputs", [False, True])
def test_a_filter_of_one_tap_has_an_empty_state(route, mlx_ops, rng, outputs):
    qkv, z, a, b, weights, conv_state, state = layer_inputs(rng, (1, 1), HEADS, "float32")
    weights = dataclasses.replace(weights, conv=weights.conv[:, :1].copy())
    args, kwargs = (qkv, z, a, b, weights, conv_state[..., :0], state), {"outputs": outputs}
    result = mlx_ops.gdn_layer(*to_mlx(args), **kwargs)
    assert worst_error("gdn_layer", result, args, kwargs) <= 1e-5


def test_a_capture_refuses_mlx_arrays(route, mx, mlx_ops):
    refusal = pytest.raises(metalrt.CaptureError, match=r"topk: .* MLX arrays")
    with metalrt.device("cpu").capture(), refusal:
        mlx_ops.topk(mx.ones((1, 4)), 2)


def test_the_plain_ops_point_to_these(mx):
    for scores, lengths in ((mx.ones((1, 4)), None), (np.ones((1, 4), np.float32), mx.array([2]))):
        with pytest.raises(TypeError, match=r"topk: \w+ must .* metalrt\.integrations\.mlx"):
            ops.topk(scores, 2, lengths=lengths)


def test_there_is_no_silent_gradient_of_zero(mx, mlx_ops):
    def best(x):
        return mlx_ops.topk(x, 1)[0].sum()

    x = mx.arange(8.0)
    for differentiate in (lambda: mx.grad(best)(x), lambda: mx.jvp(best, [x], [x])):
        with pytest.raises(ValueError, match=r"no gradient|Not implemented"):
            mx.eval(differentiate())

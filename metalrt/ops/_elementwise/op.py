"""add, multiply and the activations, which share one kernel."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._elementwise import kernels

Activation = Literal[None, "silu", "gelu_tanh", "sigmoid", "tanh", "signed_sqrt"]
ACTIVATIONS = {
    None: kernels.ACTIVATION_NONE,
    "silu": kernels.ACTIVATION_SILU,
    "gelu_tanh": kernels.ACTIVATION_GELU_TANH,
    "sigmoid": kernels.ACTIVATION_SIGMOID,
    "tanh": kernels.ACTIVATION_TANH,
    "signed_sqrt": kernels.ACTIVATION_SIGNED_SQRT,
    "clamped_silu": kernels.ACTIVATION_CLAMPED_SILU,
}
_AXES = 4
_THREADS = 128
_PLAIN = kernels.ElementwiseParams(terms=1, input_scale=1, scale=1)


def _joint_shape(shape: tuple[int, ...], array: Layout | None) -> tuple[int, ...]:
    if array is None:
        return shape
    if array.ndim > _AXES:
        refuse(array, f"have at most {_AXES} axes", list(array.shape))
    if any(1 != a != b != 1 for a, b in zip(shape[::-1], array.shape[::-1], strict=False)):
        refuse(array, f"have a shape that broadcasts against {list(shape)}", list(array.shape))
    return np.broadcast_shapes(shape, array.shape)


def _strides(array: Layout | None, axes: int) -> list[int]:
    """Byte strides for the array broadcast to so many axes."""
    strides = array.byte_strides if array else ()
    return [0] * (axes - len(strides)) + list(strides)


def _merged(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The shape and then each array's strides, with rows as long as all of the arrays allow."""
    axes = [(1, *[0] * len(strides))] * _AXES
    for length, *steps in zip(shape, *strides, strict=True):
        outer, *outer_steps = axes[-1]
        if length > 1 and outer_steps == [step * length for step in steps]:
            axes[-1] = (outer * length, *steps)
        elif length > 1:
            axes.append((length, *steps))
    return list(zip(*axes[-_AXES:], strict=True))


def _plan(
    p: Planner,
    first: Layout,
    operands: tuple[Layout, Layout | None, Layout | None],
    params: kernels.ElementwiseParams,
    sum_axis: int | None = None,
) -> None:
    """Plans the kernel for its (x, times, residual). The result has the dtype of `first`."""
    x, times, residual = operands
    shape = _joint_shape(_joint_shape((), x), times)
    inputs = [_strides(array, len(shape)) for array in (x, times)]
    if sum_axis is not None:
        if len(shape) < -sum_axis:
            refuse("sum_axis", f"be an axis of shape {list(shape)}", sum_axis)
        x_step, times_step = (strides.pop(sum_axis) for strides in inputs)
        params = params._replace(
            terms=shape[sum_axis],
            sums_rows=sum_axis == -1,
            x_step=x_step // x.itemsize,
            times_step=times_step // times.itemsize if times else 0,
        )
        shape = shape[:sum_axis] + shape[sum_axis:][1:]
    shape = _joint_shape(shape, residual)
    (y,) = p.results((shape, first.dtype), over=[array.name for array in operands if array])

    inputs = [[0] * (len(shape) - len(strides)) + strides for strides in inputs]
    shape, *strides = _merged(shape, [*inputs, *(_strides(a, len(shape)) for a in (residual, y))])
    views = [
        array._replace(shape=shape, byte_strides=steps) if array and array.size else None
        for array, steps in zip((*operands, y), strides, strict=True)
    ]
    params = params._replace(x=views[0], times=views[1], residual=views[2], y=views[3], shape=shape)
    if p.target.is_cpu:
        return kernels.cpu_elementwise(p, params, terms=x, factors=times)
    quads = math.prod(shape[:-1]) * ceil_div(shape[-1], 4)
    if quads >= 2**31:
        raise OverflowError(f"a result of shape {list(y.shape)}")
    groups = ceil_div(quads * (32 if params.sums_rows else 1), _THREADS)
    kernels.elementwise(p, params, groups, _THREADS, terms=x, factors=times)


@op("elementwise", results=("y",))
def _elementwise(
    p: Planner,
    x: Floats,
    times: Floats | None,
    residual: Floats | None,
    *,
    activation: Activation,
    input_scale: float,
    scale: float,
    sum_axis: Literal[None, -1, -2],
) -> None:
    params = _PLAIN._replace(
        activation=ACTIVATIONS[activation], input_scale=input_scale, scale=scale
    )
    _plan(p, x, (x, times, residual), params, sum_axis)


def elementwise(
    x: A,
    activation: Activation = None,
    *,
    input_scale: float = 1.0,
    scale: float = 1.0,
    times: Array | None = None,
    residual: Array | None = None,
    sum_axis: Literal[None, -1, -2] = None,
    out: A | None = None,
) -> A:
    """Returns residual + scale * activation(input_scale * x) * times, in x's dtype.

    The arrays broadcast as in NumPy, and have at most 4 axes. With `sum_axis`, the product is
    summed over that axis, which it loses, before the residual is added. "signed_sqrt" is
    sign(x) * sqrt(max(|x|, 1e-6)). `out` may be any operand of its shape.
    """
    return _elementwise.run((x, times, residual), (activation, input_scale, scale, sum_axis), out)


@op("add", results=("y",))
def _add(p: Planner, x: Floats, other: Floats | None, *, number: float, scale: float) -> None:
    if other is None:
        return _plan(p, x, (x, None, None), _PLAIN._replace(offset=scale * number))
    _joint_shape(x.shape, other)
    _plan(p, x, (other, None, x), _PLAIN._replace(scale=scale))


@op("multiply", results=("y",))
def _multiply(p: Planner, x: Floats, other: Floats | None, *, number: float) -> None:
    _plan(p, x, (x, other, None), _PLAIN._replace(scale=number))


def _is_array(other: object) -> bool:
    return hasattr(other, "shape") and not isinstance(other, np.generic)


def add(x: A, other: Array | float, *, scale: float = 1.0, out: A | None = None) -> A:
    """Returns x + scale * other, in x's dtype. `other` is a number, or an array that broadcasts."""
    array, number = (other, 0.0) if _is_array(other) else (None, other)
    return _add.run((x, array), (number, scale), out)


def multiply(x: A, other: Array | float, *, out: A | None = None) -> A:
    """Returns x * other, in x's dtype. `other` is a number, or an array that broadcasts."""
    array, number = (other, 1.0) if _is_array(other) else (None, other)
    return _multiply.run((x, array), (number,), out)

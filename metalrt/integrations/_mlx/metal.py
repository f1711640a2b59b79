"""Adds an op's kernels to MLX's lazy graph."""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import mlx.core as mx

from metalrt._core.values import Values, check_bounds
from metalrt._op import Op
from metalrt._plan.layout import Layout, packed_strides
from metalrt._plan.plan import Bound, Target
from metalrt.integrations._mlx.graph import Step, add_steps, steps_of
from metalrt.integrations._mlx.states import State

_Op = Op[tuple[str, ...]]

# MLX itself needs simdgroup_matrix. It does not report the number of cores.
_TARGET = Target("metal", 32, has_matrix=True)
_FEW_BYTES = 256

# Of a contiguous array: the shape, the dtype, and a State's `swapped` and `new`.
_Form = tuple[tuple[int, ...], mx.Dtype, bool, bool]


class _Lowered(NamedTuple):
    """A plan in MLX's terms."""

    steps: tuple[Step, ...]
    bounds: tuple[Bound, ...]
    written: dict[int, tuple[tuple[int, ...], mx.Dtype]]  # by slot, the shape and dtype


def _layout(op: _Op, slot: int, form: _Form, if_aligned: bool) -> Layout:
    shape, dtype, swapped, new = form
    size = math.prod(shape) * dtype.size
    # A few odd bytes, such as a rank's share of the heads' biases, often start anywhere. Testing
    # their alignment would gain nothing, and lose the aligned kernels whenever the test failed.
    aligned = new or (if_aligned and (size % 16 == 0 or size > _FEW_BYTES))
    strides = packed_strides(shape, dtype.size)
    if swapped:
        shape, strides = shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1]
    name = str(dtype).rpartition(".")[2]
    return Layout(op.names[slot], slot, shape, strides, name, 0 if aligned else dtype.size)


@functools.lru_cache(maxsize=1024, typed=True)
def _lower(op: _Op, forms: tuple[_Form | None, ...], *options: object) -> _Lowered:
    """A lazy array has no address yet, so the call is planned for any, and for aligned ones."""
    anywhere, layouts = (
        [form and _layout(op, slot, form, if_aligned) for slot, form in enumerate(forms)]
        for if_aligned in (False, True)
    )
    general, aligned = op.plan(_TARGET, anywhere, options), op.plan(_TARGET, layouts, options)
    made = {
        x.slot: (x.shape, getattr(mx, x.dtype)) for x in (*aligned.results, *general.scratch) if x
    }
    made |= {slot: form[:2] for slot, form in enumerate(forms) if form and form[3]}
    tested = {slot for slot, x in enumerate(layouts) if x and not x.misalignment} - made.keys()
    written = {slot: made[slot] for slot in general.written}
    return _Lowered(steps_of(general, aligned, tested, made), general.bounds, written)


def _as_list(op: _Op, slot: int, given: object) -> Values:
    name, dtype = f"{op.name}: {op.names[slot]}", op.list_dtypes[slot]
    if isinstance(given, Values):
        return given
    if dtype is None or getattr(given, "ndim", 0) > 0:
        raise TypeError(f"{name} must be an MLX array, got {type(given).__name__}")
    return Values(name, given, dtype)


def run(op: _Op, arrays: list[object], options: tuple[object, ...]) -> dict[int, mx.array]:
    """The new states and the results, by slot."""
    values: dict[int, mx.array] = {}
    forms: list[_Form | None] = [None] * len(op.names)
    for slot, given in enumerate(arrays):
        if given is None:
            continue
        array, swapped, new = given if isinstance(given, State) else (given, False, False)
        if not isinstance(array, mx.array):
            arrays[slot] = frozen = _as_list(op, slot, array)
            array = mx.array(frozen.array)
        forms[slot] = array.shape, array.dtype, swapped, new
        if not new:
            values[slot] = array

    # The planner has the message for an option that is no key.
    keyed = all(isinstance(option, Hashable) for option in options)
    lowered = (_lower if keyed else _lower.__wrapped__)(op, tuple(forms), *options)
    check_bounds(op.name, lowered.bounds, arrays)
    add_steps(lowered.steps, values)
    # No dispatch writes an array without elements.
    return {
        slot: values[slot] if slot in values else mx.zeros(*form)
        for slot, form in lowered.written.items()
    }

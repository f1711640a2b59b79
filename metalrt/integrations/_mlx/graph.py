"""Turns a plan into nodes of MLX's lazy graph, in which a kernel writes only new arrays."""

import collections
from typing import Any, NamedTuple

import mlx.core as mx

from metalrt._plan.plan import Dispatch, Plan
from metalrt.integrations._mlx.arguments import DTYPES
from metalrt.integrations._mlx.kernels import (
    DEVICE_SPACE_ELEMENTS,
    Wiring,
    custom_kernel,
    launch_data,
)

_BITS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32}
_MAX_GRID = 2**31 - 1  # MLX counts threads in an int


class Step(NamedTuple):
    """A dispatch, ready to be added to a graph."""

    wiring: Wiring
    launch: mx.array
    grid: tuple[int, int, int]
    reads: tuple[int, ...]  # the slots of its inputs
    writes: tuple[int, ...]
    partial: bool  # other steps write the rest of one of its outputs, so it starts from zeros
    merges: frozenset[int]  # the slots of which earlier steps have written a part


def _slots(dispatch: Dispatch, written: bool) -> tuple[int, ...]:
    return tuple(dict.fromkeys(b.slot for b in dispatch.bindings if b and b.written == written))


def _joint_writers(plan: Plan) -> dict[tuple[int, int], list[int]]:
    """For a dispatch and a slot that it writes, all that write it with no read between them."""
    current: dict[int, list[int]] = collections.defaultdict(list)
    found = {}
    for index, dispatch in enumerate(plan.dispatches):
        for slot in _slots(dispatch, written=False):
            current.pop(slot, None)
        for slot in _slots(dispatch, written=True):
            current[slot].append(index)
            found[index, slot] = current[slot]
    return found


def _without_params(plan: Plan) -> list[Dispatch]:
    return [dispatch._replace(params=b"") for dispatch in plan.dispatches]


def steps_of(cautious: Plan, aligned: Plan, arguments: int) -> tuple[Step, ...]:
    """Steps from the plans for inputs at any address, and for inputs on 16-byte boundaries.

    A lazy array has no address yet, and a slice may start anywhere. So where the plans differ in
    their parameters alone, a kernel gets both, and chooses by the pointers that it is given.
    """
    if (_without_params(aligned), aligned.scratch) != (_without_params(cautious), cautious.scratch):
        aligned = cautious
    writers = _joint_writers(cautious)
    steps = []
    for index, dispatch in enumerate(cautious.dispatches):
        kernel, params, (x, y, z), bindings = dispatch
        if x * kernel.threads > _MAX_GRID:
            raise ValueError(f"the arrays are too large for one MLX kernel: {x} threadgroups")
        reads, writes = _slots(dispatch, written=False), _slots(dispatch, written=True)
        inputs = {slot: f"in{number}" for number, slot in enumerate(reads)}
        outputs = {slot: f"out{number}" for number, slot in enumerate(writes)}
        wiring = Wiring(
            kernel,
            tuple((outputs if b.written else inputs)[b.slot] if b else None for b in bindings),
            tuple(inputs.values()),
            tuple(outputs.values()),
            tuple(name for slot, name in inputs.items() if slot < arguments),
        )
        offsets = [binding.offset if binding else 0 for binding in bindings]
        launch = launch_data(params, aligned.dispatches[index].params, offsets)
        partial = any(len(writers[index, slot]) > 1 for slot in writes)
        merges = frozenset(slot for slot in writes if writers[index, slot][0] != index)
        grid = (x * kernel.threads, y, z)
        steps.append(Step(wiring, launch, grid, reads, writes, partial, merges))
    return tuple(steps)


def _in_device_space(array: mx.array) -> mx.array:
    """A contiguous array, or for a small one, a larger view of the same memory."""
    array = mx.contiguous(array)
    if array.size >= DEVICE_SPACE_ELEMENTS:
        return array
    return mx.broadcast_to(array, (DEVICE_SPACE_ELEMENTS, *array.shape))


def _union(first: mx.array, second: mx.array) -> mx.array:
    """Each byte is zero in at least one of them."""
    bits = _BITS[first.itemsize]
    return (first.view(bits) | second.view(bits)).view(first.dtype)


def add_steps(steps: tuple[Step, ...], values: list[Any], forms: list[Any]) -> None:
    """Puts what the steps write into `values`, by slot. `forms` has their shapes and dtypes."""
    for step in steps:
        # No step has written what is None here, so the kernel binds it without reading it.
        inputs = [step.launch if values[slot] is None else values[slot] for slot in step.reads]
        # MLX can make the inputs contiguous itself, but would then copy a broadcast.
        all_large = all(array.size >= DEVICE_SPACE_ELEMENTS for array in inputs)
        outputs = custom_kernel(step.wiring, all_large)(
            inputs=[step.launch, *(inputs if all_large else map(_in_device_space, inputs))],
            output_shapes=[forms[slot].shape for slot in step.writes],
            output_dtypes=[DTYPES[forms[slot].dtype] for slot in step.writes],
            grid=step.grid,
            threadgroup=(step.wiring.kernel.threads, 1, 1),
            init_value=0 if step.partial else None,
        )
        for slot, output in zip(step.writes, outputs, strict=True):
            values[slot] = _union(values[slot], output) if slot in step.merges else output

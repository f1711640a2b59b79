"""Turns a plan into nodes of MLX's lazy graph, in which a kernel writes only new arrays."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import mlx.core as mx

from metalrt._plan.layout import ceil_div
from metalrt._plan.plan import Dispatch, Plan
from metalrt.integrations._mlx import kernels
from metalrt.integrations._mlx.kernels import DEVICE_SPACE_ELEMENTS, Variant, Wiring

_BITS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_MAX_GRID = 2**31 - 1  # MLX counts threads in an int

_Forms = Mapping[int, tuple[tuple[int, ...], mx.Dtype]]  # by slot, a shape and a dtype


class _Output(NamedTuple):
    """An array that a dispatch writes, perhaps with others.

    If they take turns along its rows, each makes just the range of elements that it reaches, and
    the parts are concatenated. Otherwise each starts from an array of zeros, and these are merged.
    """

    slot: int
    shape: tuple[int, ...]
    writers: int
    elements: range | None = None
    rows: int = 1  # the whole array is one, or else each index of its first axis


class Step(NamedTuple):
    """A dispatch, ready to be added to a graph."""

    wiring: Wiring
    launch: mx.array
    reads: tuple[int, ...]  # the slots of its inputs
    outputs: tuple[_Output, ...]
    options: Mapping[str, object]  # of the custom kernel's call


def _extents(dispatch: Dispatch, written: bool) -> dict[int, tuple[int, int]]:
    """By slot, the bytes that a dispatch may read, or may write."""
    found: dict[int, tuple[int, int]] = {}
    for binding in dispatch.bindings:
        if binding and binding.written == written:
            low, high = found.get(binding.slot, (binding.low, binding.high))
            found[binding.slot] = min(low, binding.low), max(high, binding.high)
    return found


def _outputs(plan: Plan, forms: _Forms) -> Iterator[tuple[_Output, ...]]:
    """For each dispatch. The writers of a slot with no read between them make one array."""
    runs: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    writes = []
    for dispatch in plan.dispatches:
        for slot in _extents(dispatch, written=False):
            runs.pop(slot, None)
        extents = _extents(dispatch, written=True)
        for slot, extent in extents.items():
            runs[slot].append(extent)
        writes.append([(slot, extent, runs[slot]) for slot, extent in extents.items()])

    def output(slot: int, extent: tuple[int, int], run: list[tuple[int, int]]) -> _Output:
        shape, dtype = forms[slot]
        lows, highs = zip(*run, strict=True)
        size = math.prod(shape) * dtype.size
        for rows in (1, shape[0]) if len(run) > 1 else ():
            last_row = size - size // rows
            if (*lows, size // rows) == (0, *(high - last_row for high in highs)):
                elements = range(extent[0] // dtype.size, extent[1] // dtype.size)
                return _Output(slot, shape, len(run), elements, rows)
        return _Output(slot, shape, len(run))

    return (tuple(output(*write) for write in dispatch) for dispatch in writes)


def _step(
    dispatches: Sequence[Dispatch], outputs: tuple[_Output, ...], tested: Set[int], forms: _Forms
) -> Step:
    """`dispatches` do the same work: the first only if the inputs in `tested` are aligned."""
    reads = tuple(dict.fromkeys(slot for d in dispatches for slot in _extents(d, written=False)))
    names = {(slot, False): f"in{number}" for number, slot in enumerate(reads)}
    names |= {(output.slot, True): f"out{number}" for number, output in enumerate(outputs)}
    # A range's array starts up to 15 elements early, so that addresses keep their alignment.
    first = {x.slot: x.elements.start & -16 for x in outputs if x.elements}
    variants, records = [], []
    for kernel, params, groups, bindings in dispatches:
        arrays = tuple(names[b.slot, b.written] if b else None for b in bindings)
        variants.append(Variant(kernel, arrays))
        offsets = [b.offset if b else 0 for b in bindings]
        for index, b in enumerate(bindings):
            if b and b.written and b.slot in first:
                offsets[index] -= first[b.slot] * forms[b.slot][1].size
        records.append((groups, offsets, params))

    threads, (x, y, z) = dispatches[0].kernel.threads, dispatches[0].groups
    if x * threads > _MAX_GRID:
        raise ValueError(f"the arrays are too large for one MLX kernel: {x} threadgroups")
    one_kernel = variants[0] == variants[-1] and dispatches[-1].groups == (x, y, z)
    wiring = Wiring(
        tuple(variants[:1] if one_kernel else variants),
        tuple(names[slot, False] for slot in reads),
        tuple(names[output.slot, True] for output in outputs),
        tuple(names[slot, False] for slot in reads if slot in tested),
    )
    options = {
        "output_shapes": [
            (x.elements.stop - first[x.slot],) if x.elements else x.shape for x in outputs
        ],
        "output_dtypes": [forms[output.slot][1] for output in outputs],
        "grid": (x * threads, y, max(z, ceil_div(math.prod(dispatches[-1].groups), x * y))),
        "threadgroup": (threads, 1, 1),
        "init_value": 0 if any(x.writers > 1 and not x.elements for x in outputs) else None,
    }
    return Step(wiring, kernels.launch_data(records), reads, outputs, options)


def steps_of(general: Plan, aligned: Plan, tested: Set[int], forms: _Forms) -> tuple[Step, ...]:
    """From the plans for inputs at any address, and for those in `tested` on 16-byte boundaries.

    Where their dispatches correspond, a step holds both, and chooses by the pointers that it gets.
    """
    if (len(aligned.dispatches), aligned.scratch) != (len(general.dispatches), general.scratch):
        aligned = general
    steps = []
    pairs = zip(aligned.dispatches, general.dispatches, _outputs(general, forms), strict=True)
    for first, second, outputs in pairs:
        alike = _extents(first, written=True) == _extents(second, written=True)
        if not (alike and first.kernel.threads == second.kernel.threads):
            first = second
        if outputs:
            steps.append(_step((first, second), outputs, tested, forms))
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


def _part(array: mx.array, output: _Output) -> mx.array:
    """What the kernel has written. A copy lets go of the gaps between its rows."""
    if output.elements is None:
        return array
    rows, count = output.rows, len(output.elements)
    pitch = math.prod(output.shape) // rows
    shape = rows, count - (rows - 1) * pitch
    return mx.contiguous(mx.as_strided(array, shape, (pitch, 1), array.size - count))


def add_steps(steps: tuple[Step, ...], values: dict[int, mx.array]) -> None:
    """Puts what the steps write into `values`, by slot."""
    parts: dict[int, list[mx.array]] = collections.defaultdict(list)
    for step in steps:
        # What no step has written, the kernel binds without reading it.
        inputs = [values.get(slot, step.launch) for slot in step.reads]
        # MLX can make the inputs contiguous itself, but would then copy a broadcast.
        all_large = all(array.size >= DEVICE_SPACE_ELEMENTS for array in inputs)
        inputs = [step.launch, *(inputs if all_large else map(_in_device_space, inputs))]
        arrays = kernels.custom_kernel(step.wiring, all_large)(inputs=inputs, **step.options)
        for output, array in zip(step.outputs, arrays, strict=True):
            slot = output.slot
            parts[slot].append(_part(array, output))
            if len(parts[slot]) < output.writers:
                continue
            if output.elements:
                values[slot] = mx.concatenate(parts.pop(slot), axis=1).reshape(output.shape)
            else:
                values[slot] = functools.reduce(_union, parts.pop(slot))

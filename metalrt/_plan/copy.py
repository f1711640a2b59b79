"""Describes a strided copy to the one kernel that makes them all."""

import math

from metalrt._plan import kernels
from metalrt._plan.dispatches import Dispatches
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.plan import Target

UNIT_TYPES = {1: "uchar", 2: "ushort", 4: "uint", 16: "uint4"}
_THREADS = 256


def _params(source: Layout, target: Layout) -> kernels.CopyParams:
    """With as few axes and as wide a unit as the layouts allow."""
    axes = [(source.itemsize, 1, 1)]  # length and both byte strides, starting from single bytes
    outer = zip(source.shape, source.byte_strides, target.byte_strides, strict=True)
    for length, read, write in sorted(outer, key=lambda axis: abs(axis[2])):
        inner, inner_read, inner_write = axes[-1]
        if (read, write) == (inner * inner_read, inner * inner_write):
            axes[-1] = (inner * length, inner_read, inner_write)
        elif length > 1:
            axes.append((length, read, write))

    (run, _, _), *rest = axes
    starts = (source.misalignment + source.offset, target.misalignment + target.offset)
    common = math.gcd(run, *starts, *(stride for axis in rest for stride in axis[1:]))
    unit = max(width for width in UNIT_TYPES if common % width == 0)
    axes = [(length, read // unit, write // unit) for length, read, write in rest]
    if run > unit or not axes:
        axes.insert(0, (run // unit, 1, 1))
    shape, source_stride, target_stride = zip(*axes, strict=True)
    return kernels.CopyParams(
        count=math.prod(shape),
        source_start=(source.offset - source.extent()[0]) // unit,
        target_start=(target.offset - target.extent()[0]) // unit,
        shape=shape,
        source_stride=source_stride,
        target_stride=target_stride,
        axes=len(axes),
        unit=unit,
    )


def _span(array: Layout) -> Layout:
    """All the bytes from a view's lowest to its highest."""
    low, high = array.extent()
    return array._replace(shape=(high - low,), byte_strides=(1,), dtype="uint8", offset=low)


def add_copy(p: Dispatches, device: Target, source: Layout, target: Layout) -> None:
    if not source.size:
        return
    params, source, target = _params(source, target), _span(source), _span(target)
    if device.is_cpu:
        kernels.cpu_strided_copy(p, params, source=source, target=target)
    else:
        groups, unit = ceil_div(params.count, _THREADS), UNIT_TYPES[params.unit]
        kernels.strided_copy(p, params, groups, _THREADS, Unit=unit, source=source, target=target)

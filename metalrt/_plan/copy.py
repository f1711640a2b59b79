"""Describes a strided copy to the one kernel that makes them all."""

import math
from typing import Any

from metalrt._plan.tensor import Tensor

UNIT_TYPES = {1: "uchar", 2: "ushort", 4: "uint", 16: "uint4"}


def copy_params(source: Tensor, target: Tensor) -> dict[str, Any]:
    """The fields of CopyParams, with as few axes and as wide a unit as the layouts allow."""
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
    return {
        "count": math.prod(shape),
        "source_start": (source.offset - source.extent()[0]) // unit,
        "target_start": (target.offset - target.extent()[0]) // unit,
        "shape": shape,
        "source_stride": source_stride,
        "target_stride": target_stride,
        "axes": len(axes),
        "unit": unit,
    }


def span(tensor: Tensor) -> Tensor:
    """All the bytes from a view's lowest to its highest."""
    low, high = tensor.extent()
    return tensor._replace(shape=(high - low,), byte_strides=(1,), dtype="uint8", offset=low)

"""Exact answers about shared bytes, for the rare layouts whose bounding ranges meet."""

from types import SimpleNamespace

import numpy as np

from metalrt._plan.layout import Layout

_MAX_WORK = 100_000  # past this much search, layouts count as overlapping


def _phantom(tensor: Layout, address: int) -> np.ndarray:
    """An array at an address that NumPy reasons about, but never reads."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": tensor.shape,
        "strides": tensor.byte_strides,
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(first: Layout, second: Layout, distance: int) -> bool:
    """Whether two views share a byte, if `second`'s array starts `distance` after `first`'s."""
    origin = 1 << 60
    arrays = (
        _phantom(first, origin + first.offset),
        _phantom(second, origin + distance + second.offset),
    )
    try:
        return np.shares_memory(*arrays, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(tensor: Layout) -> bool:
    if 0 in tensor.shape:
        return False
    reach = tensor.itemsize
    for stride, length in sorted(zip(map(abs, tensor.byte_strides), tensor.shape, strict=True)):
        if length > 1 and stride < reach:
            break
        reach += stride * (length - 1)
    else:
        return False
    # Two colliding elements first differ along some axis; shift them so that one has index 0 there.
    for axis, length in enumerate(tensor.shape):
        head = tensor.narrow(axis, 0, 1)
        if length > 1 and overlap(head, tensor.narrow(axis, 1, length - 1), 0):
            return True
        tensor = head
    return False

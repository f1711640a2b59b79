"""Copies into and out of Buffers."""

from typing import Annotated, Any

import numpy as np

from metalrt import _dtypes
from metalrt._core.buffer import Buffer
from metalrt._op import op
from metalrt._plan.declaration import Takes
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner


@op("copy_from", results=("target",), staging=False)
def _copy_from(p: Planner, data: Annotated[Layout, Takes(_dtypes.NAMES)]) -> None:
    p.copy(data, *p.results((data.shape, data.dtype)))


_copy = _copy_from.run


def host_data(caller: str, data: Any, dtype: str | None) -> np.ndarray:
    """Host data as an array of `dtype`, or of its own; Python numbers are float32 or int32."""
    array = np.asarray(data)
    kind = "f" if array.dtype.name == "bfloat16" else array.dtype.kind
    if kind not in "biuf":
        raise TypeError(f"{caller}: data must be real numbers, got {array.dtype}")
    if dtype is None and not hasattr(data, "dtype"):
        dtype = "float32" if kind == "f" else "int32"
    try:
        dtype = _dtypes.name_of(dtype or array.dtype)
    except TypeError as error:
        raise TypeError(f"{caller}: {error}; pass dtype= to convert") from None
    if dtype not in _dtypes.FLOATS and array.size and array.dtype != dtype:
        if kind == "f":
            raise TypeError(f"{caller}: data must be integers for {dtype}, got {array.dtype}")
        limits = np.iinfo(dtype)
        if not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
            raise ValueError(f"{caller}: data must fit {dtype}, got {array.min()}..{array.max()}")
    return array.astype(_dtypes.to_numpy(dtype), copy=False)


def snapshot(device: Any, array: np.ndarray) -> Buffer:
    """A shared Buffer that holds a copy of an array now. It queues nothing."""
    buffer: Buffer = device.empty(array.shape, array.dtype)
    buffer._host_view()[...] = array
    return buffer


def duplicate(source: Buffer, storage: str) -> Buffer:
    """Queues a contiguous copy."""
    return _copy((source,), (), source.device.empty(source.shape, source.dtype, storage=storage))


def copy_into(target: Buffer, data: Any) -> None:
    if not isinstance(data, Buffer):
        data = snapshot(target.device, host_data("copy_from", data, target.dtype.name))
    elif data.device is not target.device:
        raise ValueError(
            f"copy_from: data must be on {target.device!r}, got {data.device!r}; "
            "numpy.array(data) brings it to the host"
        )
    elif data.dtype != target.dtype:
        raise TypeError(f"copy_from: data must be {target.dtype}, got {data.dtype}")
    source = _broadcast(data, target)
    if source._may_overlap(target):
        source = _broadcast(duplicate(data, "private"), target)
    _copy((source,), (), target)


def _broadcast(data: Buffer, target: Buffer) -> Buffer:
    if data.shape == target.shape:
        return data
    try:
        return data._broadcast(target.shape)
    except ValueError:
        raise ValueError(
            f"copy_from: data must broadcast to shape {list(target.shape)}, got {list(data.shape)}"
        ) from None

"""Copies into and out of Buffers, and casts."""

import sys
from typing import TYPE_CHECKING, Annotated

import numpy as np

from metalrt import _dtypes
from metalrt._core.buffer import Buffer
from metalrt._core.sink import outside_capture
from metalrt._core.view import is_masked
from metalrt._core.watch import check_storage
from metalrt._op import op
from metalrt._plan import kernels
from metalrt._plan.declaration import Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import Storage

if TYPE_CHECKING:
    from metalrt._device import Device

_AnyDtype = Annotated[Layout, Takes(_dtypes.NAMES)]
_THREADS = 256


@op("copy_from", results=("target",), staging=False)
def _copy(p: Planner, data: _AnyDtype) -> None:
    p.copy(data, *p.results((data.shape, data.dtype)))


@op("astype", results=("target",))
def _cast(p: Planner, data: _AnyDtype, *, dtype: str) -> None:
    (target,) = p.results((data.shape, dtype))
    source = data if data.contiguous else p.staged(data)
    params = kernels.CastParams(data.size, _dtypes.CODES[data.dtype], _dtypes.CODES[dtype])
    if p.target.is_cpu:
        kernels.cpu_cast(p, params, source=source, target=target)
    else:
        groups = ceil_div(data.size, _THREADS)
        kernels.cast(p, params, groups, _THREADS, source=source, target=target)


def converted(source: Buffer, dtype: str) -> Buffer:
    """Queues a contiguous copy in that dtype."""
    if dtype == source.dtype.name:
        return _copy.run((source,), (), None)
    return _cast.run((source,), (dtype,), None)


def as_numpy(data: object) -> np.ndarray:
    """PyTorch and MLX cannot hand bfloat16 to NumPy, so it goes as its bits."""
    torch, mlx = sys.modules.get("torch"), sys.modules.get("mlx.core")
    if torch and isinstance(data, torch.Tensor):
        check_storage(data, "the data")
        tensor = data.detach().resolve_neg().cpu()
        if tensor.dtype != torch.bfloat16:
            return np.asarray(tensor)
        return np.asarray(tensor.view(torch.int16)).view(_dtypes.to_numpy("bfloat16"))
    if mlx and isinstance(data, mlx.array) and data.dtype == mlx.bfloat16:
        return np.asarray(data.view(mlx.uint16)).view(_dtypes.to_numpy("bfloat16"))
    return np.asarray(data)


def host_data(caller: str, data: object, dtype: str | None) -> np.ndarray:
    """Host data as an array of `dtype`, or of its own; Python numbers are float32 or int32."""
    if is_masked(data):
        raise ValueError(f"{caller}: data must have no masked elements; use its filled()")
    array = as_numpy(data)
    kind = "f" if array.dtype.type.__name__ == "bfloat16" else array.dtype.kind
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


def snapshot(device: "Device", array: np.ndarray) -> Buffer:
    """A shared Buffer that holds a copy of an array now. It queues nothing."""
    buffer = device.empty(array.shape, array.dtype)
    buffer._host_view()[...] = array
    return buffer


def duplicate(source: Buffer, storage: Storage) -> Buffer:
    """Queues a contiguous copy in that storage, even during a capture."""
    target = source.device.empty(source.shape, source.dtype, storage=storage)
    return outside_capture(_copy.run, (source,), (), target)


def copy_into(target: Buffer, data: object) -> None:
    if not isinstance(data, Buffer):
        data = snapshot(target.device, host_data("copy_from", data, _dtypes.name_of(target.dtype)))
    elif data.device is not target.device:
        raise ValueError(
            f"copy_from: data must be on {target.device!r}, got {data.device!r}; "
            "numpy.array(data) brings it to the host"
        )
    elif data.dtype != target.dtype:
        raise TypeError(f"copy_from: data must be {target.dtype}, got {data.dtype}")
    source = _broadcast(data, target)
    if source._may_overlap(target):
        source = _broadcast(data.copy(), target)
    _copy.run((source,), (), target)


def _broadcast(data: Buffer, target: Buffer) -> Buffer:
    if data.shape == target.shape:
        return data
    try:
        return data._broadcast(target.shape)
    except ValueError:
        raise ValueError(
            f"copy_from: data must broadcast to shape {list(target.shape)}, got {list(data.shape)}"
        ) from None

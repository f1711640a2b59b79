"""Runs the ops on PyTorch's tensors: on the CPU, and on the current stream of CUDA or MPS."""

import numpy as np
import torch

from metalrt._core.stream import launch_group
from metalrt._core.tensors import TensorReader
from metalrt._device import open_device
from metalrt._plan.host import Host
from metalrt.integrations._torch import upload as _upload
from metalrt.integrations._torch.host import PLAIN, TorchHost

_DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_hosts: dict[torch.device, Host] = {}


class _NativeHost(TorchHost):
    """Tensors in memory that one of metalrt's own devices can address."""

    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        self._index = place.index or 0
        self.device = open_device(place.type, self._index)
        self.target = self.device._registry.target
        exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        device = _DLPACK_DEVICE_TYPES[place.type], self._index
        self.reader = TensorReader(exchange, PLAIN, torch.is_grad_enabled, *device)


class _CpuHost(_NativeHost):
    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, device=self.place)


class _CudaHost(_NativeHost):
    """Results and scratch come from torch's allocator, which orders their reuse by stream."""

    def stream(self) -> int:
        # The public current_stream() builds a Stream object, which takes as long as a launch.
        return torch._C._cuda_getCurrentRawStream(self._index)

    def upload(self, values: np.ndarray) -> torch.Tensor:
        tensor = self.empty(values.shape, "int32" if values.dtype == np.int32 else "float32")
        queue, threads = self.device._queue, _upload.KERNEL.threads
        pipeline = self.device._registry.pipeline(_upload.KERNEL)
        for offset, params in _upload.pieces(values):
            launch_group(
                queue, self.stream(), pipeline, threads, params, tensor.data_ptr() + offset
            )
        return tensor


def _open_host(place: torch.device) -> Host:
    if place.type == "cpu":
        return _CpuHost(place)
    if place.type == "cuda":
        return _CudaHost(place)
    if place.type == "mps":
        from metalrt.integrations._torch.mps import mps_host

        return mps_host()
    raise ValueError(f"must be on the CPU, CUDA or MPS, got a tensor on {place}")


def _host_on(place: torch.device) -> Host:
    # Not functools.cache, about which torch.compile warns.
    return _hosts.get(place) or _hosts.setdefault(place, _open_host(place))


def host_of(array: object) -> Host | None:
    """None for PyTorch's other objects, such as a torch.Size."""
    return _host_on(array.device) if isinstance(array, torch.Tensor) else None

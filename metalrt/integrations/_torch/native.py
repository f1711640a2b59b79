"""Runs the ops on PyTorch's tensors: on the CPU, and on the current stream of CUDA or MPS."""

from typing import cast

import numpy as np
import torch
from torch._C import _is_tracing
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from metalrt._core.gpu_queue import GpuQueue
from metalrt._core.tensors import TensorReader
from metalrt._device import Device, open_device
from metalrt.integrations._torch import upload
from metalrt.integrations._torch.host import PLAIN, TorchHost

_DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_hosts: dict[torch.device, TorchHost] = {}


class _NativeHost(TorchHost):
    """Tensors in memory that one of metalrt's own devices can address."""

    device: Device

    def __init__(self, place: torch.device) -> None:
        super().__init__(place)
        self._index: int = place.index or 0
        self.device = open_device(place.type, self._index)
        self.target = self.device._registry.target
        self.reader = TensorReader(torch, PLAIN, _DLPACK_DEVICE_TYPES[place.type], self._index)


class _CudaHost(_NativeHost):
    """Results and scratch come from torch's allocator, which orders their reuse by stream."""

    def stream(self) -> int:
        # The public current_stream() builds a Stream object, which takes as long as a launch.
        stream: int = torch._C._cuda_getCurrentRawStream(self._index)
        return stream

    def upload(self, values: np.ndarray) -> torch.Tensor:
        tensor = self.empty(values.shape, "int32" if values.dtype == np.int32 else "float32")
        queue, threads = cast(GpuQueue, self.device._queue), upload.KERNEL.threads
        pipeline = self.device._registry.pipeline(upload.KERNEL)
        for offset, params in upload.pieces(values):
            queue.launch_group(self.stream(), pipeline, threads, params, tensor.data_ptr() + offset)
        return tensor


def _open_host(place: torch.device) -> TorchHost:
    if place.type == "cpu":
        return _NativeHost(place)
    if place.type == "cuda":
        return _CudaHost(place)
    if place.type == "mps":
        from metalrt.integrations._torch.mps import MpsHost

        return MpsHost(place)
    raise ValueError(f"must be on the CPU, CUDA or MPS, got a tensor on {place}")


def is_recorded() -> bool:
    """Whether torch.jit.trace or make_fx is at work. They see only what goes through PyTorch."""
    if not is_in_torch_dispatch_mode():
        return bool(_is_tracing())
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


def host_of(tensor: torch.Tensor) -> TorchHost:
    if is_recorded():
        raise ValueError(
            "must not be traced by make_fx or torch.jit.trace, which would miss the op"
        )
    place = tensor.device
    # Not functools.cache, about which torch.compile warns.
    return _hosts.get(place) or _hosts.setdefault(place, _open_host(place))

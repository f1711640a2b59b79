"""Runs the ops on PyTorch's tensors: on the CPU, and on the current stream of CUDA or MPS."""

import functools

import numpy as np
import torch

from metalrt._core.stream import launch_group
from metalrt._device import open_device
from metalrt._plan.host import Host
from metalrt.integrations import _upload
from metalrt.integrations._torch_host import TorchHost


class _CpuHost(TorchHost):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.device = open_device("cpu")
        self.target = self.device._registry.target

    def upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, device=self.place)


class _CudaHost(TorchHost):
    """Results and scratch come from torch's allocator, which orders their reuse by stream."""

    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self.device = open_device("cuda", index)
        self.target = self.device._registry.target
        self._index = index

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


@functools.cache
def _host_on(place: torch.device) -> Host:
    if place.type == "cpu":
        return _CpuHost()
    if place.type == "cuda":
        return _CudaHost(place.index)
    if place.type == "mps":
        from metalrt.integrations._mps import mps_host

        return mps_host()
    raise ValueError(f"must be on the CPU, CUDA or MPS, got a tensor on {place}")


def host_of(array: object) -> Host | None:
    """None for PyTorch's other objects, such as a torch.Size."""
    return _host_on(array.device) if isinstance(array, torch.Tensor) else None

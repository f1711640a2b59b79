"""Launches plans on PyTorch's MPS stream, through torch.mps.compile_shader."""

import functools
import itertools
import os
import struct
from collections.abc import Callable, Sequence

import numpy as np
import torch

from metalrt._errors import CompileError, MetalRTError
from metalrt._plan.plan import Binding, Plan, Target
from metalrt._shading.kernels import Kernel, metal_source
from metalrt.integrations._torch import upload
from metalrt.integrations._torch.host import TorchHost

_REGION_BITS = 40
_FEWEST_CORES = 7  # of any Apple GPU. PyTorch reports none in a virtual machine.
_regions = itertools.count()


@functools.lru_cache(maxsize=4096)
def _region(buffer: int) -> int:
    """An address for an MTLBuffer's contents, far from every other's.

    On MPS `data_ptr()` counts from the buffer object, so that unrelated tensors seem to overlap.
    """
    return (1 + next(_regions) % (1 << 22)) << _REGION_BITS


@functools.lru_cache(maxsize=4096)
def _as_integers(params: bytes) -> tuple[int, ...]:
    """PyTorch takes no bytes, but passes a sequence of ints to setBytes as int64."""
    padded = params + bytes(-len(params) % 8)
    return struct.unpack(f"<{len(padded) // 8}q", padded)


class MpsHost(TorchHost):
    """Results and scratch come from torch's allocator, and its encoder orders the dispatches."""

    def __init__(self, place: torch.device) -> None:
        # PyTorch reads this once, and applies it to every shader that it compiles.
        if os.environ.get("PYTORCH_MPS_FAST_MATH", "0") != "0":
            raise MetalRTError(
                "metalrt cannot run on MPS while PYTORCH_MPS_FAST_MATH is set, since its kernels "
                "rely on infinities and NaN; unset it and restart Python"
            )
        super().__init__(place)
        cores = torch.backends.mps.get_core_count() or _FEWEST_CORES
        self.target = Target("metal", cores, has_matrix=True)
        self._functions: dict[Kernel, Callable[..., None]] = {}
        self._unused = self.empty((16,), "uint8")  # for a pointer that the kernel will not touch

    def describe(self, array: torch.Tensor) -> tuple[int, Sequence[int], Sequence[int], str]:
        address, shape, strides, dtype = super().describe(array)
        offset = array.storage_offset() * array.element_size()
        return _region(address - offset) + offset, shape, strides, dtype

    def upload(self, values: np.ndarray) -> torch.Tensor:
        # A copy from the host would wait for the stream.
        tensor = self.empty(values.shape, values.dtype.name)
        for offset, params in upload.pieces(values):
            self._dispatch(upload.KERNEL, params, (1, 1, 1), [_shifted(tensor, offset)])
        return tensor

    def launch(self, plan: Plan, arrays: list[torch.Tensor | None]) -> None:
        """Runs a plan on its arguments and results, which are None where absent."""
        for dispatch in plan.dispatches:
            self._function(dispatch.kernel)  # so that a refused shader leaves nothing queued
        arrays = [*arrays, *[self.empty(scratch.shape, scratch.dtype) for scratch in plan.scratch]]
        for kernel, params, groups, bindings in plan.dispatches:
            self._dispatch(kernel, params, groups, [self._pointer(b, arrays) for b in bindings])

    def _pointer(self, binding: Binding | None, arrays: list[torch.Tensor]) -> torch.Tensor:
        return self._unused if binding is None else _shifted(arrays[binding.slot], binding.offset)

    def _function(self, kernel: Kernel) -> Callable[..., None]:
        if kernel not in self._functions:
            try:
                library = torch.mps.compile_shader(metal_source(kernel))
                self._functions[kernel] = getattr(library, kernel.entry_name)
            except (SyntaxError, RuntimeError) as error:
                raise CompileError(f"{kernel}: {error}") from error
        return self._functions[kernel]

    def _dispatch(
        self, kernel: Kernel, params: bytes, groups: Sequence[int], pointers: list[torch.Tensor]
    ) -> None:
        self._function(kernel)(
            _as_integers(params),
            *pointers,
            threads=(groups[0] * kernel.threads, groups[1], groups[2]),
            group_size=(kernel.threads, 1, 1),
        )


def _shifted(tensor: torch.Tensor, offset: int) -> torch.Tensor:
    """A tensor that starts `offset` bytes after this one. PyTorch binds nothing but the start."""
    if not offset:
        return tensor
    return tensor.as_strided((), (), tensor.storage_offset() + offset // tensor.element_size())

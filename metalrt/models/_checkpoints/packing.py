"""Packs matrices onto a device, a few MB at a time, while another thread reads the next pieces."""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from metalrt import Device, ops
from metalrt._core.sink import outside_capture
from metalrt.models._checkpoints.tensors import Tensor
from metalrt.ops._linear.layout import arrange
from metalrt.ops._linear.weight import _fill

_AHEAD = 2  # pieces


class Matrix:
    """Tensors whose rows are to be joined in one Weight, and the type to round them to, if any."""

    def __init__(self, tensors: Sequence[Tensor], quantize: str | None) -> None:
        self.tensors, self.quantize = tensors, quantize
        outlines = (tensor.source(tensor.outline, quantize) for tensor in tensors)
        self.packing = arrange([(source.type.layout, source.shape) for source in outlines])


def pack(matrices: Sequence[Matrix], device: Device) -> list[ops.Weight]:
    weights = []
    with ThreadPoolExecutor(1, "metalrt-reader") as reader:
        pieces = _read_ahead(reader, [tensor for x in matrices for tensor in x.tensors])
        for matrix in matrices:
            weight, start = ops.Weight._empty(matrix.packing, device), 0
            while start < weight.nbytes:
                tensor, arrays = next(pieces)
                source = tensor.source(arrays.result(), matrix.quantize)
                start += outside_capture(_fill, weight._data[start:], source)
            weights.append(weight)
    return weights


def _read_ahead(
    reader: ThreadPoolExecutor, tensors: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Future[Sequence[np.ndarray]]]]:
    waiting = collections.deque[tuple[Tensor, Future[Sequence[np.ndarray]]]]()
    for tensor in tensors:
        for piece in tensor.pieces():
            waiting.append((tensor, reader.submit(tensor.read, piece)))
            if len(waiting) > _AHEAD:
                yield waiting.popleft()
    yield from waiting

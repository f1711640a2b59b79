"""Tensors that still lie in their files, and the account of which have been taken."""

import dataclasses
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from metalrt import _dtypes, device, ops
from metalrt.models._checkpoints.config import Config
from metalrt.models._checkpoints.shapes import Shape
from metalrt.ops._linear import sources

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor, of which nothing is read or copied before `read` is called.

    Attributes:
        format: One of FLOATS, a GGUF type, or MLX's affine format with its bits, as in "MLX4".
        read: Gives the floats, or GGUF's bytes, or MLX's data, scales and biases. They differ from
            `shape` only in their last axis.
    """

    shape: Shape
    format: str
    nbytes: int
    read: Callable[[], Sequence[np.ndarray]]

    @staticmethod
    def of(values: np.ndarray) -> "Tensor":
        return Tensor(values.shape, "F32", 4 * values.size, lambda: [np.asarray(values, "float32")])

    @staticmethod
    def stack(parts: Sequence["Tensor"]) -> "Tensor":
        """Tensors of one shape and format, along a new first axis."""

        def read() -> list[np.ndarray]:
            return [np.stack(arrays) for arrays in zip(*(p.read() for p in parts), strict=True)]

        first = parts[0]
        return Tensor((len(parts), *first.shape), first.format, len(parts) * first.nbytes, read)

    def rows(self, index: slice | np.ndarray) -> "Tensor":
        *outer, before, width = self.shape
        after = len(np.arange(before)[index])

        def read() -> list[np.ndarray]:
            return [array[..., index, :] for array in self.read()]

        return Tensor((*outer, after, width), self.format, self.nbytes // before * after, read)

    def source(self, quantize: str | None = None) -> sources.Source:
        """What a Weight is packed from."""
        arrays = self.read()
        if self.format in FLOATS:
            return sources.array(arrays[0], quantize)
        if self.format.startswith("MLX"):
            data, scales, biases = arrays
            return sources.mlx(data, scales, biases, int(self.format[3:]))
        return sources.gguf(arrays[0], self.format)

    def floats(self) -> np.ndarray:
        if self.format in FLOATS:
            return self.read()[0].astype(np.float32)
        arrays = [np.atleast_2d(array) for array in self.read()]
        matrix = dataclasses.replace(self, read=lambda: arrays)
        return ops.Weight._pack([matrix.source()], device("cpu")).dequantize().reshape(self.shape)


class Checkpoint(NamedTuple):
    """`tensors` has the names and shapes of `shapes(config)`."""

    config: Config
    tensors: dict[str, Tensor]
    stop_tokens: frozenset[int]
    sampling: dict[str, float]


class Stored(NamedTuple):
    """A tensor as its file describes it. `data` is its bytes, mapped."""

    path: Path
    shape: Shape
    type: str
    data: np.ndarray

    def tensor(self) -> Tensor:
        dtype = FLOATS.get(self.type, "uint32" if self.type == "U32" else "uint8")
        array = self.data.view(_dtypes.to_numpy(dtype)).reshape(*self.shape[:-1], -1)
        return Tensor(self.shape, self.type, array.nbytes, lambda: [array])


def map_file(path: Path) -> np.ndarray:
    """A file's bytes. They stay mapped for as long as a view of them lives."""
    with open(path, "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


class Inventory:
    """The tensors of a checkpoint. Each must be taken, in the shape that the config gives it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stored: dict[str, Stored] = {}
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def add(self, name: str, stored: Stored) -> None:
        if name in self:
            raise ValueError(f"{stored.path}: tensor {name} is also in {self.stored[name].path}")
        self.stored[name] = stored

    def error(self, name: str, cause: str) -> ValueError:
        path = self.stored[name].path if name in self else self.path
        return ValueError(f"{path}: tensor {name} {cause}")

    def peek(self, name: str) -> Stored:
        if name not in self:
            raise self.error(name, "is missing")
        return self.stored[name]

    def take(self, name: str, shape: Shape, types: Sequence[str]) -> Tensor:
        stored = self.peek(name)
        if stored.type not in types:
            raise self.error(name, f"has type {stored.type}; it must be one of {', '.join(types)}")
        if stored.shape != shape:
            raise self.error(name, f"must have shape {list(shape)}, got {list(stored.shape)}")
        tensor = stored.tensor()
        # Only vectors are checked: the matrices would take as long as loading them.
        if len(shape) == 1 and stored.type in FLOATS and not np.isfinite(tensor.floats()).all():
            raise self.error(name, "is damaged: it holds NaN or infinity")
        self._taken.add(name)
        return tensor

    def finish(self) -> None:
        if left := [name for name in self.stored if name not in self._taken]:
            others = f", and so are {len(left) - 1} more" if left[1:] else ""
            raise self.error(left[0], f"is unexpected in this architecture{others}")

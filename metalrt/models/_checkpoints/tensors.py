"""Tensors that still lie in their files, and the account of which have been taken."""

import dataclasses
import fcntl
import functools
import math
import os
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np

from metalrt import _dtypes, device, ops
from metalrt.ops._linear import sources
from metalrt.ops._linear.layout import TILE_ROWS

Shape = tuple[int, ...]
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
SPLIT_MXFP4 = "mxfp4"  # with its exponents in an array of their own, unlike GGUF's
ALL = slice(None)
_DTYPES = FLOATS | {"U32": "uint32", "I32": "int32", "I64": "int64"}  # other types are bytes
_PIECE_BYTES = 2 << 20
_BULK_BYTES = 1 << 18
_F_RDADVISE = 44  # macOS's


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor, of which nothing is read or copied before `read` is called.

    Attributes:
        format: One of FLOATS, a GGUF type, SPLIT_MXFP4, or MLX's affine format with its bits, as
            in "MLX4".
        read: Gives a range of the first axis: the floats, or GGUF's bytes, or the codes, scales
            and any biases. In the last axis they may differ from `shape`. A vector comes whole.
        gather: Gives scattered rows, far faster, of a matrix that is one array.
    """

    shape: Shape
    format: str
    read: Callable[[slice], Sequence[np.ndarray]]
    gather: Callable[[np.ndarray], np.ndarray] | None = None

    @staticmethod
    def of(values: np.ndarray) -> "Tensor":
        return Tensor(values.shape, "F32", lambda part: [np.asarray(values[part], "float32")])

    @staticmethod
    def stack(parts: Sequence["Tensor"]) -> "Tensor":
        """Tensors of one shape and format, along a new first axis."""

        def read(part: slice) -> list[np.ndarray]:
            if not parts[part]:
                return [np.empty((0, *x.shape), x.dtype) for x in parts[0].outline]
            planes = zip(*(tensor.read(ALL) for tensor in parts[part]), strict=True)
            return [np.stack(arrays) if arrays[1:] else arrays[0][None] for arrays in planes]

        return Tensor((len(parts), *parts[0].shape), parts[0].format, read)

    def rows(self, index: slice | np.ndarray) -> "Tensor":
        """Some rows of a matrix, or of each expert."""
        *experts, before, width = self.shape
        chosen = np.arange(before)[index]

        def read(part: slice) -> Sequence[np.ndarray]:
            if experts:
                return [array[:, index] for array in self.read(part)]
            wanted = chosen[part]
            first, last = int(wanted.min(initial=before)), int(wanted.max(initial=-1))
            return [array[wanted - first] for array in self.read(slice(first, last + 1))]

        return Tensor((*experts, len(chosen), width), self.format, read)

    def transposed(self) -> "Tensor":
        """A stack of float matrices, each with its axes swapped."""
        count, rows, width = self.shape

        def read(part: slice) -> list[np.ndarray]:
            return [np.ascontiguousarray(self.read(part)[0].swapaxes(1, 2))]

        return Tensor((count, width, rows), self.format, read)

    @functools.cached_property
    def outline(self) -> list[np.ndarray]:
        """Arrays like those of `read(ALL)`, with no values behind them."""
        rows = [np.empty(x.shape[-1], x.dtype) for x in self.read(slice(0))]
        return [np.broadcast_to(row, (*self.shape[:-1], len(row))) for row in rows]

    def pieces(self) -> list[slice]:
        """Ranges of a few MB that cover the first axis, in whole experts or tiles of rows."""
        unit = TILE_ROWS if len(self.shape) == 2 else 1
        step = unit * max(_PIECE_BYTES // (unit * self.outline[0][0].nbytes), 1)
        return [slice(first, first + step) for first in range(0, self.shape[0], step)]

    def source(self, arrays: Sequence[np.ndarray], quantize: str | None = None) -> sources.Source:
        """What a Weight is packed from, given arrays from `read` or `outline`."""
        if self.format in FLOATS:
            return sources.array(arrays[0], quantize)
        if self.format.startswith("MLX"):
            data, scales, biases = arrays
            return sources.mlx(data, scales, biases, int(self.format[3:]))
        if self.format == SPLIT_MXFP4:
            return sources.mxfp4(*arrays)
        return sources.gguf(arrays[0], self.format)

    def floats(self, part: slice = ALL) -> np.ndarray:
        """The values in a range of the first axis, as float32."""
        arrays = self.read(part)
        if self.format in FLOATS:
            return arrays[0].astype(np.float32)
        weight = ops.Weight._pack([self.source([np.atleast_2d(x) for x in arrays])], device("cpu"))
        return weight.dequantize().reshape(-1, *self.shape[1:])


class File:
    """An open file, which is read and never mapped.

    Page faults are several times slower than reads, and a mapped file that is cut short kills the
    process. It stays open while a tensor of it lives, even if its name is removed.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        self.size, self._written = status.st_size, status.st_mtime_ns

    def read(self, start: int, count: int) -> np.ndarray:
        data, done = np.empty(count, np.uint8), 0
        if sys.platform == "darwin":  # a cached copy of the weights would compete with the GPU's
            fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, count >= _BULK_BYTES)
        while done < count:
            if not (more := os.preadv(self._descriptor, [data[done:].data], start + done)):
                raise ValueError(f"{self.path}: truncated: it was cut short while it was in use")
            done += more
        if os.fstat(self._descriptor).st_mtime_ns != self._written:
            raise ValueError(f"{self.path}: it was overwritten while it was in use; load it again")
        return data

    def gather(self, starts: list[int], count: int) -> np.ndarray:
        """Short pieces in rising order, so that the last one's `read` checks the file for all."""
        for start in starts:  # an SSD serves several in the time of one, if it knows of them
            if sys.platform == "darwin":
                fcntl.fcntl(self._descriptor, _F_RDADVISE, struct.pack("qi4x", start, count))
            else:
                os.posix_fadvise(self._descriptor, start, count, os.POSIX_FADV_WILLNEED)
        pieces = [os.pread(self._descriptor, count, start) for start in starts[:-1]]
        return np.frombuffer(b"".join([*pieces, self.read(starts[-1], count).data]), np.uint8)


class Stored(NamedTuple):
    """A tensor as its file describes it."""

    file: File
    shape: Shape
    type: str
    start: int
    nbytes: int

    def tensor(self) -> Tensor:
        dtype = _dtypes.to_numpy(_DTYPES.get(self.type, "uint8"))

        def read(part: slice) -> list[np.ndarray]:
            if len(self.shape) < 2:
                return [self.file.read(self.start, self.nbytes).view(dtype)]
            chosen, each = range(self.shape[0])[part], self.nbytes // self.shape[0]
            data = self.file.read(self.start + chosen.start * each, len(chosen) * each)
            row = each // math.prod(self.shape[1:-1]) // dtype.itemsize
            return [data.view(dtype).reshape(len(chosen), *self.shape[1:-1], row)]

        def gather(rows: np.ndarray) -> np.ndarray:
            each = self.nbytes // self.shape[0]
            data = self.file.gather((self.start + rows * each).tolist(), each)
            return data.view(dtype).reshape(len(rows), -1)

        return Tensor(self.shape, self.type, read, gather)


class Container(Protocol):
    """A checkpoint's tensors, under transformers' names without "model."."""

    kind: Literal["safetensors", "gguf", "random"]
    path: Path

    def shape(self, name: str) -> Shape | None:
        """As it is stored, or None if it is absent."""

    def take(self, name: str, shape: Shape, types: Sequence[str] = ()) -> Tensor:
        """It must have one of `types`, or by default any type that holds floats."""

    def error(self, name: str, cause: str) -> ValueError: ...

    def check_untaken(self) -> None:
        """Refuses a tensor that has not been taken, unless text needs none of its kind."""


def stacked_experts(tensors: Container, name: str, shape: Shape) -> Tensor:
    """A stack of experts that were written one by one."""
    names = (name.replace(".experts.", f".experts.{i}.") for i in range(shape[0]))
    experts = [tensors.take(expert, shape[1:]) for expert in names]
    kinds = {(x.format, *((y.dtype, y.shape) for y in x.read(slice(0)))) for x in experts}
    if len(kinds) > 1:
        raise tensors.error(name, "must have one type for all its experts")
    return Tensor.stack(experts)


class Inventory:
    """The tensors in some files, by the files' names. Each must be taken, or be `spare`."""

    def __init__(self, path: Path, spare: Callable[[str], object]) -> None:
        self.path, self._spare = path, spare
        self.stored: dict[str, Stored] = {}
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def add(self, name: str, stored: Stored) -> None:
        if name in self and not self._spare(name):
            other = self.stored[name].file.path
            raise ValueError(f"{stored.file.path}: tensor {name} is also in {other}")
        self.stored[name] = stored

    def shape(self, name: str) -> Shape | None:
        return self.stored[name].shape if name in self else None

    def error(self, name: str, cause: str) -> ValueError:
        path = self.stored[name].file.path if name in self else self.path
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
        self._taken.add(name)
        return stored.tensor()

    def check_untaken(self) -> None:
        if left := [x for x in self.stored if x not in self._taken and not self._spare(x)]:
            others = f", and so are {len(left) - 1} more" if left[1:] else ""
            raise self.error(left[0], f"is unexpected in this architecture{others}")

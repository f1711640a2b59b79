"""A matrix, packed once for the products."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metalrt import _device
from metalrt._core.buffer import Buffer
from metalrt._core.sink import outside_capture
from metalrt._device import Device
from metalrt._plan.checks import refuse
from metalrt._types import Array
from metalrt.ops._linear import sources
from metalrt.ops._linear.layout import TILE_ROWS, Packing, arrange
from metalrt.ops._linear.rows import look_up
from metalrt.ops._linear.sources import Source

_STAGING_BYTES = 32 << 20


class Weight:
    """A matrix [N, K], or [E, N, K] for experts, on one device, in the layout of the products.

    Packing loses nothing, and keeps no reference to its source. Make one with `from_array`,
    `from_gguf`, `from_mlx`, `from_mxfp4` or `join`.
    """

    __slots__ = ("__weakref__", "_data", "_packing", "_vector")
    _data: Buffer
    _packing: Packing
    _vector: Buffer | None  # of a single row, once `moe` has needed it

    def __init__(self) -> None:
        raise TypeError(
            "make a Weight with Weight.from_array, from_gguf, from_mlx, from_mxfp4 or join"
        )

    @classmethod
    def _of(cls, data: Buffer, packing: Packing) -> "Weight":
        self = cls.__new__(cls)
        self._data, self._packing, self._vector = data, packing, None
        return self

    @classmethod
    def from_array(
        cls,
        array: ArrayLike,
        *,
        device: Device | None = None,
        quantize: Literal["Q8_0", "Q4_0"] | None = None,
    ) -> "Weight":
        """Packs float32, float16 or bfloat16 values as they are, or rounded to a GGUF type."""
        return cls._pack([sources.array(array, quantize)], device)

    @classmethod
    def from_gguf(cls, blocks: ArrayLike, type: str, *, device: Device | None = None) -> "Weight":
        """Packs a GGUF tensor, given as uint8 [..., N, bytes a row] and a type such as "Q4_K"."""
        return cls._pack([sources.gguf(blocks, type)], device)

    @classmethod
    def from_mlx(
        cls,
        data: ArrayLike,
        scales: ArrayLike,
        biases: ArrayLike,
        *,
        bits: int,
        device: Device | None = None,
    ) -> "Weight":
        """Packs what `mx.quantize` gives in its affine mode. The shapes give the group size."""
        return cls._pack([sources.mlx(data, scales, biases, bits)], device)

    @classmethod
    def from_mxfp4(
        cls, codes: ArrayLike, scales: ArrayLike, *, device: Device | None = None
    ) -> "Weight":
        """Packs MXFP4 whose exponents lie apart, as uint8 `scales` [..., N, K / 32].

        `codes` are transformers' uint8 [..., N, K / 32, 16], or MLX's uint32 [..., N, K / 8].
        """
        return cls._pack([sources.mxfp4(codes, scales)], device)

    @classmethod
    def join(cls, weights: Iterable["Weight"]) -> "Weight":
        """Stacks copies of matrices of equal K and any types along N, for one `linear`."""
        weights = list(weights)
        for weight in weights:
            require_weight("Weight.join: each of weights", weight)
        _check_joinable([weight.shape for weight in weights])
        device = weights[0]._data.device
        for weight in weights:
            if weight._data.device is not device:
                refuse(
                    "Weight.join: weights",
                    f"all be on {device!r}",
                    f"one on {weight._data.device!r}",
                )
        width = weights[0].shape[1]
        parts = [part for weight in weights for part in weight._packing.parts]
        joined = cls._empty(arrange([(part.layout, (part.rows, width)) for part in parts]), device)
        start = 0
        for weight in weights:
            outside_capture(joined._data[start : start + weight.nbytes].copy_from, weight._data)
            start += weight.nbytes
        return joined

    @classmethod
    def _empty(cls, packing: Packing, device: Device) -> "Weight":
        return cls._of(device.empty(packing.nbytes, "uint8", storage="local"), packing)

    @classmethod
    def _pack(cls, matrices: Sequence[Source], device: Device | None) -> "Weight":
        """Packs one source, or several as `join` would stack them."""
        device = _device.device() if device is None else device
        if not isinstance(device, Device):
            raise TypeError(
                f"Weight: device must be a Device, as from metalrt.device, got {device!r}"
            )
        if len(matrices) != 1:
            _check_joinable([source.shape for source in matrices])
        weight = cls._empty(arrange([(s.type.layout, s.shape) for s in matrices]), device)
        start = 0
        for source in matrices:
            start += outside_capture(_fill, weight._data[start:], source)
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K] or [E, N, K], without the padding."""
        return self._packing.shape

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device."""
        return self._packing.nbytes

    def dequantize(self) -> NDArray[np.float32]:
        """Its values, as a new array on the host."""
        packing = self._packing
        data = np.asarray(self._data)
        values = np.empty((packing.experts, packing.rows, packing.width), np.float32)
        for part in packing.parts:
            # With its padding, a part is one matrix, whatever the number of experts.
            padded = part.tiles * TILE_ROWS
            whole = arrange([(part.layout, (packing.experts * padded, packing.width))])
            rows = np.arange(packing.experts)[:, None] * padded + np.arange(part.rows)
            out = values[:, part.first_row : part.first_row + part.rows]
            look_up.run((rows, data[part.offset :][: whole.nbytes]), (whole,), out)
        return values.reshape(packing.shape)

    def __repr__(self) -> str:
        kind = self._data.device.kind
        return f"<metalrt.ops.Weight {list(self.shape)}, {self.nbytes} bytes on {kind}>"


def require_weight(name: str, value: object) -> None:
    if not isinstance(value, Weight):
        raise TypeError(
            f"{name} must be a Weight, got {type(value).__name__}; Weight.from_array packs an array"
        )


def _check_joinable(shapes: Sequence[tuple[int, ...]]) -> None:
    if not shapes or any(len(shape) != 2 or shape[1] != shapes[0][1] for shape in shapes):
        got = ", ".join(str(list(shape)) for shape in shapes) or "none"
        refuse("Weight.join: weights", "be one or more matrices [N, K] of equal K", got)


def _fill(target: Buffer, source: Source) -> int:
    """Packs a source into the start of `target`, and returns the bytes that it took."""
    device, packing = target.device, arrange([(source.type.layout, source.shape)])
    tile_bytes = packing.parts[0].tile_bytes
    tiles = packing.nbytes // tile_bytes
    data, *factors = source.arrays
    # The first argument chooses the CPU device that does the work.
    rows: Array = device.wrap(data) if device.kind == "cpu" else data
    scales, minimums = (*factors, None, None)[:2]

    def pack(first: int, count: int, out: NDArray[np.generic]) -> None:
        options = source.type, first, count
        sources.pack_tiles.run((rows, scales, minimums), options, out[: count * tile_bytes])

    if target.storage == "shared":
        pack(0, tiles, target._host_view())
        return packing.nbytes
    step = min(tiles, -(-_STAGING_BYTES // tile_bytes))
    staging = device.empty(step * tile_bytes, "uint8")
    for first in range(0, tiles, step):
        count = min(step, tiles - first)
        pack(first, count, staging.numpy())  # which waits for the last copy
        target[first * tile_bytes :][: count * tile_bytes].copy_from(staging[: count * tile_bytes])
    return packing.nbytes


def unpacked(prefix: str, *weights: Weight) -> tuple[list[object], tuple[Packing, ...]]:
    """The data and the packings of a gate, an up and a down."""
    for name, weight in zip(("gate", "up", "down"), weights, strict=True):
        require_weight(prefix + name, weight)
    return [weight._data for weight in weights], tuple(weight._packing for weight in weights)

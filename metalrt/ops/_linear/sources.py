"""Matrices as checkpoints hold them, checked and ready for the packer."""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from metalrt._dtypes import CODES, FLOATS
from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Takes
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._transfer import as_numpy
from metalrt.ops._linear import kernels
from metalrt.ops._linear.layout import BLOCK, Encoding, arrange

Bytes = Annotated[Layout, Takes(("uint8",))]
_SPAN = 256  # the weights of a row that the packer reads at once


class BlockType(NamedTuple):
    """`weights` of a row take `nbytes`, which the packer reads as `format`."""

    weights: int
    nbytes: int
    format: int
    layout: Encoding
    float_dtype: str = "float32"


def _small(nbytes: int, codes: int, affine: bool = False) -> BlockType:
    return BlockType(BLOCK, nbytes, kernels.FORMAT_SMALL_BLOCKS, Encoding(codes, affine))


def _large(nbytes: int, format: int, codes: int, subs: int, affine: bool = False) -> BlockType:
    return BlockType(_SPAN, nbytes, format, Encoding(codes, affine, subs, group_shift=3))


_FP4 = Encoding(kernels.CODES_FP4, scale_dtype="bfloat16")
GGUF_TYPES = {
    "F32": BlockType(1, 4, kernels.FORMAT_FLOATS, Encoding(kernels.CODES_F32), "float32"),
    "F16": BlockType(1, 2, kernels.FORMAT_FLOATS, Encoding(kernels.CODES_F16), "float16"),
    "BF16": BlockType(1, 2, kernels.FORMAT_FLOATS, Encoding(kernels.CODES_BF16), "bfloat16"),
    "Q8_0": _small(34, kernels.CODES_8),
    "Q4_0": _small(18, kernels.CODES_4),
    "Q4_1": _small(20, kernels.CODES_4, affine=True),
    "Q5_0": _small(22, kernels.CODES_5),
    "Q5_1": _small(24, kernels.CODES_5, affine=True),
    "IQ4_NL": _small(18, kernels.CODES_TABLE),
    "MXFP4": BlockType(BLOCK, 17, kernels.FORMAT_MXFP4, _FP4),
    "Q2_K": _large(84, kernels.FORMAT_Q2_K, kernels.CODES_2, 2, affine=True),
    "Q3_K": _large(110, kernels.FORMAT_Q3_K, kernels.CODES_3, 2),
    "Q4_K": _large(144, kernels.FORMAT_Q4_K_OR_Q5_K, kernels.CODES_4, 1, affine=True),
    "Q5_K": _large(176, kernels.FORMAT_Q4_K_OR_Q5_K, kernels.CODES_5, 1, affine=True),
    "Q6_K": _large(210, kernels.FORMAT_Q6_K, kernels.CODES_6, 2),
    "IQ3_S": _large(110, kernels.FORMAT_IQ3_S, kernels.CODES_ODD, 1),
    "IQ4_XS": _large(136, kernels.FORMAT_IQ4_XS, kernels.CODES_TABLE, 1),
}
_FLOAT_TYPES = dict(zip(FLOATS, ("F32", "F16", "BF16"), strict=True))
_MLX_CODES = {2: kernels.CODES_2, 3: kernels.CODES_3, 4: kernels.CODES_4, 5: kernels.CODES_5}
_MLX_CODES |= {6: kernels.CODES_6, 8: kernels.CODES_8}
_MLX_GROUP_SHIFTS = {32: 0, 64: 1, 128: 2}


class Source(NamedTuple):
    """`arrays` are bytes, as [experts, rows, bytes]: the data, then any scales and minimums."""

    shape: tuple[int, ...]
    type: BlockType
    arrays: tuple[NDArray[np.uint8], ...]


def _matrix(name: str, value: ArrayLike, dtypes: tuple[str, ...]) -> NDArray[np.generic]:
    found = as_numpy(value)
    if found.dtype.name not in dtypes or not found.dtype.isnative:
        raise TypeError(f"{name} must be {' or '.join(dtypes)}, got {found.dtype}")
    if found.ndim not in (2, 3) or not found.size:
        refuse(
            name, "have 2 axes, or 3 for experts, and not be empty", f"shape {list(found.shape)}"
        )
    return found


def _source(type: BlockType, *arrays: NDArray[np.generic]) -> Source:
    dense = [a if a.strides[-1] == a.itemsize else np.array(a, order="C") for a in arrays]
    as_bytes = [a.view(np.uint8) if a.ndim == 3 else a.view(np.uint8)[None] for a in dense]
    width = as_bytes[0].shape[-1] // type.nbytes * type.weights
    return Source((*arrays[0].shape[:-1], width), type, tuple(as_bytes))


def array(values: ArrayLike, quantize: str | None = None) -> Source:
    floats = _matrix("Weight.from_array: array", values, FLOATS)
    type = GGUF_TYPES[_FLOAT_TYPES[floats.dtype.name]]
    if quantize is None:
        return _source(type, floats)
    if quantize not in ("Q8_0", "Q4_0"):
        refuse("Weight.from_array: quantize", "be None, 'Q8_0' or 'Q4_0'", repr(quantize))
    if floats.shape[-1] % BLOCK:
        expectation = f"have rows of a multiple of {BLOCK} to become {quantize}"
        refuse("Weight.from_array: array", expectation, f"shape {list(floats.shape)}")
    return _source(type._replace(layout=GGUF_TYPES[quantize].layout), floats)


def gguf(blocks: ArrayLike, type: str) -> Source:
    if not isinstance(type, str) or type not in GGUF_TYPES:
        refuse("Weight.from_gguf: type", f"be one of {', '.join(GGUF_TYPES)}", repr(type))
    data, known = _matrix("Weight.from_gguf: blocks", blocks, ("uint8",)), GGUF_TYPES[type]
    if data.shape[-1] % known.nbytes:
        expectation = f"have rows of whole {type} blocks, of {known.nbytes} bytes each"
        refuse("Weight.from_gguf: blocks", expectation, f"shape {list(data.shape)}")
    return _source(known, data)


def mlx(data: ArrayLike, scales: ArrayLike, biases: ArrayLike, bits: int) -> Source:
    if not isinstance(bits, int | np.integer) or bits not in _MLX_CODES:
        refuse("Weight.from_mlx: bits", f"be one of {', '.join(map(str, _MLX_CODES))}", repr(bits))
    words = _matrix("Weight.from_mlx: data", data, ("uint32",))
    factors = _matrix("Weight.from_mlx: scales", scales, FLOATS)
    minimums = _matrix("Weight.from_mlx: biases", biases, (factors.dtype.name,))
    if minimums.shape != factors.shape:
        expectation = f"have the shape of scales, {list(factors.shape)}"
        refuse("Weight.from_mlx: biases", expectation, list(minimums.shape))
    group, rest = divmod(words.shape[-1] * 32, int(bits) * factors.shape[-1])
    if rest or group not in _MLX_GROUP_SHIFTS or factors.shape[:-1] != words.shape[:-1]:
        expectation = (
            f"have a number for every 32, 64 or 128 {bits}-bit codes of data {list(words.shape)}"
        )
        refuse("Weight.from_mlx: scales", expectation, f"shape {list(factors.shape)}")
    layout = Encoding(_MLX_CODES[bits], True, 0, _MLX_GROUP_SHIFTS[group], factors.dtype.name)
    type = BlockType(BLOCK, 4 * int(bits), kernels.FORMAT_MLX, layout)
    return _source(type, words, factors, minimums)


def mxfp4(codes: ArrayLike, scales: ArrayLike) -> Source:
    exponents = _matrix("Weight.from_mxfp4: scales", scales, ("uint8",))
    given = np.asarray(codes)
    rows = (
        given.reshape(*exponents.shape[:-1], -1) if given.shape == (*exponents.shape, 16) else given
    )
    rows = _matrix("Weight.from_mxfp4: codes", rows, ("uint8", "uint32"))
    if (*rows.shape[:-1], rows.shape[-1] * rows.itemsize / 16) != exponents.shape:
        expectation = f"have 16 bytes for each of the scales {list(exponents.shape)}"
        refuse("Weight.from_mxfp4: codes", expectation, f"{given.dtype} {list(given.shape)}")
    return _source(BlockType(BLOCK, 16, kernels.FORMAT_MLX, _FP4), rows, exponents)


@op("pack_weight", results=("packed",), staging=False)
def pack_tiles(
    p: Planner,
    data: Bytes,
    scales: Bytes | None,
    minimums: Bytes | None,
    *,
    type: BlockType,
    first: int,
    count: int,
) -> None:
    """Packs `count` tiles of a Source from `first` on, counted through its experts. CPU only."""
    _, rows, row_bytes = data.shape
    (part,) = arrange([(type.layout, (rows, row_bytes // type.nbytes * type.weights))]).parts
    (packed,) = p.results(((count * part.tile_bytes,), "uint8"))
    params = kernels.PackParams(
        data,
        scales,
        minimums,
        part.struct(),
        first_tile=first,
        tiles=count,
        row_bytes=row_bytes,
        span_bytes=_SPAN // type.weights * type.nbytes,
        format=type.format,
        float_dtype=CODES[type.float_dtype],
    )
    kernels.cpu_pack_weight(p, params, packed=packed)

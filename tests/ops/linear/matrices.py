"""Random weights in every format, and their values as other libraries read them."""

import gguf
import numpy as np

import metalrt
from metalrt import ops
from metalrt.ops._linear.cases import random_blocks
from metalrt.ops._linear.sources import GGUF_TYPES
from tests.support.arrays import normal

# A name such as "MLX4/64/bfloat16" gives the bits, the group size and the dtype of the scales.
MLX = ("MLX2/32/float16", "MLX3/64/bfloat16", "MLX4/64/bfloat16", "MLX4/32/float32")
MLX += ("MLX5/128/float16", "MLX6/64/float16", "MLX8/128/bfloat16")
FORMATS = (*GGUF_TYPES, *MLX)


def gguf_values(blocks, type):
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[type])


def mlx_arrays(rng, format, shape, size=1.0):
    """(data, scales, biases), and the values that they stand for."""
    bits, group, dtype = format.removeprefix("MLX").split("/")
    bits, group = int(bits), int(group)
    codes = rng.integers(0, 2**bits, shape, np.uint8)
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    data = np.packbits(stream.reshape(*shape[:-1], -1), axis=-1, bitorder="little")
    counts = (*shape[:-1], shape[-1] // group)
    scales, biases = (
        normal(rng, counts, dtype, size / 2**bits),
        normal(rng, counts, dtype, size / 2),
    )
    each = [np.repeat(x.astype(np.float32), group, axis=-1) for x in (scales, biases)]
    return (data.view(np.uint32), scales, biases), each[0] * codes + each[1]


def matrix(rng, format, shape, device=None):
    """A Weight, by default on the CPU, whose products with Gaussian rows are near 1; its values."""
    device, size = device or metalrt.device("cpu"), shape[-1] ** -0.5
    if format in GGUF_TYPES:
        blocks = random_blocks(rng, format, shape, size)
        return ops.Weight.from_gguf(blocks, format, device=device), gguf_values(blocks, format)
    arrays, values = mlx_arrays(rng, format, shape, size)
    return ops.Weight.from_mlx(*arrays, bits=int(format[3]), device=device), values

"""Sample calls of the products, in each regime and with each kind of codes."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from metalrt._cases import Case, OnDevice
from metalrt._dtypes import to_numpy
from metalrt.ops._linear import sources
from metalrt.ops._linear.weight import Weight

# Where a block's float16 scales are, if not first, and its weights' size if they are 1.
_SCALES_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
_CODE_SIZES = {"Q8_0": 74, "IQ4_NL": 68, "Q2_K": 12, "Q3_K": 43, "Q4_K": 250, "Q5_K": 620}
_CODE_SIZES |= {"Q6_K": 1370, "IQ3_S": 140, "IQ4_XS": 1260, "Q4_0": 5, "Q4_1": 9}
_CODE_SIZES |= {"Q5_0": 9, "Q5_1": 18}


def random_blocks(
    rng: np.random.Generator, type: str, shape: tuple[int, ...], size: float = 1.0
) -> NDArray[np.uint8]:
    """A GGUF tensor whose weights are about `size` in magnitude."""
    known = sources.GGUF_TYPES[type]
    if known.layout.dense:
        return (
            (rng.standard_normal(shape) * size).astype(to_numpy(known.float_dtype)).view(np.uint8)
        )
    counts = (*shape[:-1], shape[-1] // known.weights)
    blocks = rng.integers(0, 256, (*counts, known.nbytes), np.uint8)
    if type == "MXFP4":
        blocks[..., 0] = rng.integers(-1, 2, counts) + round(np.log2(size / 8)) + 128
        return blocks.reshape(*shape[:-1], -1)
    scales = rng.standard_normal((*counts, 1 + known.layout.affine)) * size / _CODE_SIZES[type]
    at = _SCALES_AT.get(type, 0)
    blocks[..., at : at + 2 * scales.shape[-1]] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def weight(types: str, *shape: int) -> OnDevice:
        """One matrix of each type, joined."""
        parts = [
            sources.gguf(random_blocks(rng, type, shape, shape[-1] ** -0.5), type)
            for type in types.split()
        ]
        return OnDevice(lambda device: Weight._pack(parts, device))

    def floats(*shape: int) -> NDArray[np.float32]:
        return rng.standard_normal(shape, np.float32)

    def feed_forward(*experts: int) -> list[OnDevice]:
        return [weight("Q4_0", *experts, *shape) for shape in ((32, 64), (32, 64), (64, 32))]

    tokens = np.array([3, 32, -1, 33, 16], np.int32)
    yield Case("embedding", "Q6_K", (tokens, weight("Q6_K", 33, 256)), tolerance=1e-6)
    joined = weight("Q4_K Q5_0 Q6_K Q8_0 IQ4_XS BF16", 17, 256)
    small = weight("Q2_K Q3_K IQ3_S MXFP4", 17, 256)
    for rows in (1, 5, 40):
        yield Case("linear", f"{rows} rows, small types", (floats(rows, 256), small), {}, 1e-2)
        x, fused = floats(rows, 256), {"norm": floats(256), "residual": floats(rows, 102)}
        yield Case("linear", f"{rows} rows, joined", (x, joined), fused, 1e-2)
        yield Case("linear", f"{rows} rows, float32", (floats(rows, 70), weight("F32", 33, 70)))
        gate, up = weight("Q4_K", 33, 256), weight("Q4_K", 33, 256)
        yield Case("swiglu", f"{rows} rows", (x, gate, up), tolerance=2e-2)
        arguments = floats(rows, 64), weight("F32", 4, 64), *feed_forward(4)
        shared = *feed_forward(), floats(64) / 8
        yield Case("moe", f"{rows} rows", arguments, {"k": 2, "shared": shared}, 2e-2)
        routing = rng.integers(0, 4, (rows, 2), np.int32), floats(rows, 2)
        biases = floats(4, 32), floats(4, 32), floats(4, 64)
        options = {"activation": "clamped_silu", "limit": 2.0, "biases": biases}
        yield Case(
            "experts", f"{rows} rows", (arguments[0], routing, *arguments[2:]), options, 2e-2
        )
    yield Case("swiglu", "GELU", (x[:1], gate, up), {"activation": "gelu_tanh"}, 2e-2)
    wide = [weight("Q4_K", 256, 256) for _ in range(3)]
    yield Case("mlp", "40 rows", (x, *wide), {"residual": x}, 2e-2)
    for count in (32, 256, 512):
        bias = rng.permutation(count).astype(np.float32)  # which keeps the logits apart
        terms = {"k": 4, "bias": bias, "scales": floats(count)}
        yield Case(
            "route", f"{count} experts", (floats(2, 8) / 16, weight("F32", count, 8)), terms, 1e-4
        )
    # Only a matrix of some size gets the GPU's kernels that are built for its format.
    large = weight("Q4_0", 1030, 320)
    for rows in (1, 8, 32, 40):
        yield Case("linear", f"{rows} rows, a large Q4_0", (floats(rows, 320), large), {}, 1e-2)

"""Sample calls of `sample` and `uniforms`."""

from collections.abc import Iterator

import numpy as np

from metalrt import _dtypes
from metalrt._cases import Case


def peaked_logits(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Rows whose mass lies in a few tokens, so that no draw is decided by rounding."""
    logits = rng.standard_normal(shape) - 12
    for row in logits.reshape(-1, shape[-1]):
        row[rng.choice(row.size, 24, replace=False)] = rng.permutation(24) / 8
    return logits.astype(_dtypes.to_numpy(dtype))


def shaping(rng: np.random.Generator, vocabulary: int) -> dict[str, np.ndarray]:
    """The filters and penalties of three lanes."""
    return {
        "top_k": np.array([0, 12, 0], np.int32),
        "top_p": np.array([1.0, 0.8, 0.6], np.float32),
        "min_p": np.array([0.0, 0.0, 0.3], np.float32),
        "counts": rng.integers(2, size=(3, vocabulary), dtype=np.int32),
        "presence_penalty": np.array([0.7, 0.3, 0.0], np.float32),
        "repetition_penalty": np.array([1.3, 1.1, 1.0], np.float32),
    }


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for dtype, vocabulary in zip(_dtypes.FLOATS, (2100, 2051, 2104), strict=True):
        options = {
            "temperature": np.array([0.0, 0.7, 1.3], np.float32),
            "uniforms": rng.random(3, np.float32),
        }
        if dtype == "float32":
            options |= shaping(rng, vocabulary)
        yield Case("sample", dtype, (peaked_logits(rng, (3, vocabulary), dtype),), options)
    seeds, positions = np.array([0, -5, 2**40 + 3]), np.array([0, 7, 200_000], np.int32)
    yield Case("uniforms", "int64", (seeds, positions, 19), tolerance=0)

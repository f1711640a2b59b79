"""Sample calls of the ops that adjust logits, draw from them and score them."""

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
        scored = rng.standard_normal((2, 2, vocabulary)).astype(_dtypes.to_numpy(dtype))
        yield Case("logprobs", dtype, (scored, rng.integers(2000, size=(2, 2), dtype=np.int32), 5))
    adjustments = {
        "drafts": np.array([[1500, 1500], [7, -1]], np.int32),
        "counts": rng.integers(3, size=(2, 1600), dtype=np.int32),
        "seen": rng.integers(-(2**31), 2**31, (2, 50), np.int32),
        "repetition_penalty": np.array([1.3, 1.0], np.float32),
        "presence_penalty": 0.5,
        "frequency_penalty": np.array([0.25, -0.5], np.float32),
        "bias": rng.standard_normal((2, 1600), np.float32),
        "allowed": rng.integers(-(2**31), 2**31, (2, 3, 50), np.int32),
    }
    logits = rng.standard_normal((2, 3, 1600), np.float32)
    yield Case("adjust_logits", "float32", (logits,), adjustments)
    seeds, positions = np.array([0, -5, 2**40 + 3]), np.array([0, 7, 200_000], np.int32)
    yield Case("uniforms", "int64", (seeds, positions, 19), tolerance=0)

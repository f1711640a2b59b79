"""Sample calls of topk, which between them reach each of its kernels and stages."""

from collections.abc import Iterator

import numpy as np

from metalrt._cases import Case
from metalrt._dtypes import FLOATS, to_numpy


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def scores(rows: int, length: int, dtype: str = "float32") -> np.ndarray:
        drawn = rng.standard_normal((rows, length))
        drawn[:, 5:11] = np.nan, np.inf, -np.inf, -0.0, 0.0, 1e-40
        return drawn.astype(to_numpy(dtype))

    for dtype, k in zip(FLOATS, (1500, 16, 100), strict=True):
        lengths = np.array([3001, 40, 0], np.int32)
        yield Case("topk", f"{dtype}, k={k}", (scores(3, 3001, dtype), k), {"lengths": lengths}, 0)
    yield Case("topk", "short rows", (scores(2, 257), 8), tolerance=0)
    yield Case("topk", "long row, k=16", (scores(1, 40_001), 16), tolerance=0)
    yield Case("topk", "long row, k=64", (scores(1, 70_001), 64), tolerance=0)
    tied = rng.choice(np.array([-1, 0, 1], np.float32), (1, 9000), p=[0.5, 0.48, 0.02])
    yield Case("topk", "crowded bins", (tied, 512), tolerance=0)
    lopsided = rng.random((1, 32_768), np.float32) + (np.arange(32_768, dtype=np.int16) % 4 == 0)
    yield Case("topk", "lopsided buckets", (lopsided, 1000), tolerance=0)
    yield Case("topk", "constant", (np.ones((1, 9000), np.float32), 512), tolerance=0)

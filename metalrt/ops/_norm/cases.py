"""Sample calls of rms_norm."""

from collections.abc import Iterator

import numpy as np

from metalrt._cases import Case
from metalrt._dtypes import FLOATS, to_numpy


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for dtype, width, tolerance in zip(FLOATS, (576, 33, 1024), (1e-5, 5e-3, 5e-3), strict=True):
        x = rng.standard_normal((3, width)).astype(to_numpy(dtype))
        yield Case("rms_norm", dtype, (x, rng.random(width, np.float32)), tolerance=tolerance)
    x, residual = rng.standard_normal((2, 2, 3, 40), np.float32)
    yield Case("rms_norm", "no gain", (x,))
    yield Case("rms_norm", "a residual", (x, x[0] + 1), {"residual": residual, "scale": 0.5})

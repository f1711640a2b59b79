"""Sample calls of add, multiply and each activation."""

from collections.abc import Iterator

import numpy as np

from metalrt._cases import Case


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    x, times = rng.standard_normal((2, 3, 4, 70), np.float32) * 4
    yield Case("add", "broadcast", (x, times[0, 0].astype(np.float16)), {"scale": 0.5})
    yield Case("multiply", "a number", (x, 3.0))
    for activation in ("silu", "gelu_tanh", "sigmoid", "tanh", "signed_sqrt"):
        yield Case("elementwise", activation, (x * 8, activation), {"times": times, "scale": 2})
    for axis in (-1, -2):
        yield Case("elementwise", f"a sum over axis {axis}", (x,), {"times": x, "sum_axis": axis})

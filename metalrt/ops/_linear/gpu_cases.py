"""Sample calls for the forms of the GPU's kernels that only a matrix of some size reaches."""

from collections.abc import Iterator

import numpy as np

from metalrt._cases import Case, OnDevice
from metalrt.ops._linear.weight import Weight


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((1030, 320), np.float32)
    weight = OnDevice(lambda device: Weight.from_array(values, device=device, quantize="Q4_0"))
    for rows in (1, 8, 32, 40):
        x = rng.standard_normal((rows, 320), np.float32)
        yield Case("linear", f"{rows} rows, a kernel for Q4_0", (x, weight), tolerance=1e-2)

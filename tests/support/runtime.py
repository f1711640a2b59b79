"""The smallest op, for tests of the runtime around it."""

import numpy as np

from metalrt import reference
from tests.support.arrays import assert_close


def gating_inputs(rng, rows=2, heads=8):
    shapes = [(rows, heads), (rows, heads), (heads,), (heads,)]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_gates(results, inputs):
    for result, expected in zip(results, reference.gdn_gating(*inputs), strict=True):
        assert_close(result, expected, 1e-5)


def counted(dev, before):
    """The dispatches, barriers and waits since a snapshot of the counters."""
    return tuple(now - then for now, then in zip(dev.counters[:3], before, strict=False))

"""On the CPU a row's bits depend on neither the number of rows nor the number of threads."""

import numpy as np
import pytest

import metalrt
from metalrt import ops
from tests.ops.linear.matrices import matrix
from tests.support.arrays import assert_same_bits, normal
from tests.support.instruction_sets import SETS


def _calls(dev, format):
    rng = np.random.default_rng(0)
    shapes = [(300, 256), (6, 256), (6, 256, 256)]
    weight, router, experts = (matrix(rng, format, shape, dev)[0] for shape in shapes)
    norm = dev.array(normal(rng, 256))
    return [
        lambda x: ops.linear(dev.array(x), weight, norm=norm),
        lambda x: ops.swiglu(dev.array(x), weight, weight),
        lambda x: ops.moe(dev.array(x), router, experts, experts, experts, k=3),
    ]


@pytest.mark.parametrize("isa", SETS)
@pytest.mark.parametrize("format", ["Q4_K", "Q6_K", "BF16"])
def test_equal_bits(isa, format, rng, monkeypatch):
    monkeypatch.setenv("METALRT_ISA", isa)
    x, expected = normal(rng, (140, 256)), None
    for threads in (1, 2, 7):
        monkeypatch.setenv("METALRT_NUM_THREADS", str(threads))
        calls = _calls(metalrt.Device("cpu"), format)
        expected = expected or [call(x) for call in calls]
        for call, whole in zip(calls, expected, strict=True):
            for rows in (1, 2, 16, 140):
                assert_same_bits(call(x[-rows:]), whole[-rows:])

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


@pytest.mark.parametrize("isa", SETS)
def test_every_option_at_any_number_of_rows(isa, rng, monkeypatch):
    """1,500 rows take several passes of each kernel, and more than one group for an expert."""
    monkeypatch.setenv("METALRT_ISA", isa)
    monkeypatch.setenv("METALRT_NUM_THREADS", "3")
    dev = metalrt.Device("cpu")
    shapes = [(5, 96), (5, 96, 96), (96, 96)]
    router, experts, dense = (matrix(rng, "Q4_0", shape, dev)[0] for shape in shapes)
    gain, gains, five = (dev.array(normal(rng, shape)) for shape in (96, (3, 32), 5))
    biases, networks = (dev.array(normal(rng, (5, 96))),) * 3, (experts,) * 3
    clamped = {"activation": "clamped_silu", "biases": biases, "shared": (*(dense,) * 3, gain)}

    def streams(x):
        return x.reshape(-1, 3, 32)

    def apart(x):
        routing = ops.route(x, router, k=3, scales=five, norm=gain)
        return ops.experts(x, routing, *networks, activation="gelu_tanh", residual=x)

    calls = [
        apart,
        lambda x: ops.moe(x, router, *networks, k=2, router_bias=five, norm=gain, **clamped),
        lambda x: ops.swiglu(x, dense, dense, activation="gelu_tanh", biases=(gain, gain)),
        lambda x: ops.linear(x, dense, bias=gain, residual=x),
        lambda x: ops.rms_norm(streams(x), gains, residual=streams(x), scale=0.3),
        lambda x: ops.add(x[:, :1], x[:, 1:2], scale=0.3),
        lambda x: ops.elementwise(x[:, :7], "tanh", times=x[:, 7:14], scale=3, residual=gain[:7]),
        lambda x: ops.elementwise(x, "silu", times=x, sum_axis=-1),
        lambda x: ops.elementwise(streams(x), "sigmoid", times=gains, sum_axis=-2),
    ]
    x = normal(rng, (1500, 96))
    for call in calls:
        whole = call(dev.array(x))
        for rows in (1, 2, 17, 129, 700):
            assert_same_bits(call(dev.array(x[-rows:])), whole[-rows:])

"""A kernel whose effect is easy to see."""

SOURCE = """
#include <metal_stdlib>
using namespace metal;
kernel void increment(device int *x [[buffer(0)]], uint i [[thread_position_in_grid]]) {
    x[i] += 1;
}
"""


def increment(dev, x):
    pipeline = dev.compile(SOURCE).pipeline("increment")
    with dev.encoder() as encoder:
        encoder.dispatch(pipeline, [x], groups=(1,), threads=x.shape)
    return x

// dynamic_conv: a thread for each channel of each row. The grid is (channels, rows, lanes).
#include "common/common.h"
#include "params.h"

KERNEL void dynamic_conv(constant DynamicConvParams &p, const device float *x,
                         const device float *base, const device float *delta,
                         const device float *residual, device float *y, Place at) {
    const int channel = int(at.group.x * at.threads + at.index);
    const int row = int(at.group.y), lane = int(at.group.z);
    if (channel >= p.width)
        return;
    x += lane * p.x.stride[0] + channel;
    delta += lane * p.delta.stride[0] + row * p.delta.stride[1] +
             (channel / p.group) * p.delta.stride[3];
    float sum = 0.0f;
    if (p.residual.present)
        sum = residual[lane * p.residual.stride[0] + row * p.residual.stride[1] + channel];
    for (int tap = 0; tap < p.taps && tap <= row; ++tap) {
        const float weight =
            base[tap * p.base.stride[0] + channel] + delta[tap * p.delta.stride[2]];
        sum = fma(weight, x[(row - tap) * p.x.stride[1]], sum);
    }
    y[lane * p.y.stride[0] + row * p.y.stride[1] + channel] = sum;
}

// dynamic_conv. A part is one row, and a vector lies within one group of channels.
#include "speculation/params.h"

mrt_status run(Cpu cpu, const DynamicConvParams &p, const float *x, const float *base,
               const float *delta, const float *residual, float *y) {
    const int64_t count = int64_t(p.lanes) * p.rows;
    parallel(cpu.threads_for(0.15 * count * p.width * p.taps), count, [&](int64_t part, int) {
        const int64_t lane = part / p.rows, row = part % p.rows;
        const auto start = [&](const Operand &array) {
            return lane * array.stride[0] + row * array.stride[1];
        };
        for (int64_t group = 0, end = p.group; end <= p.width; ++group, end += p.group) {
            const int64_t shifts = start(p.delta) + group * p.delta.stride[3];
            for (int64_t at = end - p.group; at < end; at += LANES) {
                const int64_t left = end - at;
                F32 sum = residual ? load(residual + start(p.residual) + at, left) : F32{};
                for (int64_t tap = 0; tap < p.taps && tap <= row; ++tap) {
                    const F32 weight = load(base + tap * p.base.stride[0] + at, left) +
                                       delta[shifts + tap * p.delta.stride[2]];
                    sum =
                        mul_add(weight, load(x + start(p.x) - tap * p.x.stride[1] + at, left), sum);
                }
                store(y + start(p.y) + at, sum, left);
            }
        }
    });
    return MRT_OK;
}

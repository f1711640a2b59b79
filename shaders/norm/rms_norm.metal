// RMS norm, with a threadgroup for each row.
#include "common/common.h"
#include "params.h"

// A thread starts the loads of AT_ONCE elements before it waits for the first.
enum NormSizes { MOST_SIMDS = 16, AT_ONCE = 6 };

struct NormMemory {
    float squares[MOST_SIMDS];
};

template <typename T>
KERNEL void rms_norm(constant NormParams &p, const device T *x, const device uchar *weight,
                     const device uchar *residual, device T *y, threadgroup NormMemory &memory,
                     Place at) {
    const int threads = int(at.threads);
    x += at.group.x * p.x.stride[0];
    y += at.group.x * p.y.stride[0];
    float squares = 0.0f;
    for (int first = int(at.index); first < p.width; first += AT_ONCE * threads) {
        T values[AT_ONCE];
        UNROLL for (int j = 0, i = first; j < AT_ONCE; ++j, i += threads) {
            values[j] = i < p.width ? x[i] : T(0);
        }
        UNROLL for (int j = 0; j < AT_ONCE; ++j) {
            squares = fma(to_float(values[j]), to_float(values[j]), squares);
        }
    }
    squares = simd_sum(squares);
    if (at.lane == 0)
        memory.squares[at.simd] = squares;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    squares = simd_sum(at.lane < at.threads / 32 ? memory.squares[at.lane] : 0.0f);

    const float factor = rsqrt(squares / float(p.width) + p.eps);
    const long gains_start = at.group.x % uint(p.gains) * p.weight.stride[0];
    const long addends_start = at.group.x * p.residual.stride[0];
    for (int first = int(at.index); first < p.width; first += AT_ONCE * threads) {
        T values[AT_ONCE];
        uint gains[AT_ONCE], addends[AT_ONCE];
        UNROLL for (int j = 0, i = first; j < AT_ONCE; ++j, i += threads) {
            values[j] = i < p.width ? x[i] : T(0);
            gains[j] = load_bits(weight, p.weight.dtype, gains_start + i * p.weight.stride[1],
                                 p.weight.present && i < p.width);
            addends[j] =
                load_bits(residual, p.residual.dtype, addends_start + i * p.residual.stride[1],
                          p.residual.present && i < p.width);
        }
        UNROLL for (int j = 0, i = first; j < AT_ONCE; ++j, i += threads) {
            const float gain = p.weight.present ? from_bits(gains[j], p.weight.dtype) : 1.0f;
            const float addend = from_bits(addends[j], p.residual.dtype);
            if (i < p.width)
                store(y + i, fma(to_float(values[j]) * factor, gain, addend) * p.scale);
        }
    }
}

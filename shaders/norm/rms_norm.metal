// RMS norm, with a threadgroup for each row.
#include "common/common.h"
#include "params.h"

enum NormSizes { MOST_SIMDS = 8 };

struct NormMemory {
    float squares[MOST_SIMDS];
};

// `Plain` says that there is one gain, and neither a residual nor a scale.
template <typename T, bool Plain>
KERNEL void rms_norm(constant NormParams &p, const device T *x, const device uchar *weight,
                     const device uchar *residual, device T *y, threadgroup NormMemory &memory,
                     Place at) {
    x += at.group.x * p.x.stride[0];
    y += at.group.x * p.y.stride[0];
    float squares = 0.0f;
    for (int i = int(at.index); i < p.width; i += int(at.threads))
        squares = fma(to_float(x[i]), to_float(x[i]), squares);
    squares = simd_sum(squares);
    if (at.lane == 0)
        memory.squares[at.simd] = squares;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    squares = simd_sum(at.lane < at.threads / 32 ? memory.squares[at.lane] : 0.0f);

    const float factor = rsqrt(squares / float(p.width) + p.eps);
    const long gains = Plain ? 0 : at.group.x % uint(p.gains) * p.weight.stride[0];
    for (int i = int(at.index); i < p.width; i += int(at.threads)) {
        float value = to_float(x[i]) * factor;
        if (Plain || p.weight.present)
            value *= load_any(weight, p.weight.dtype, gains + i * p.weight.stride[1]);
        if (!Plain && p.residual.present)
            value += load_any(residual, p.residual.dtype,
                              at.group.x * p.residual.stride[0] + i * p.residual.stride[1]);
        store(y + i, Plain ? value : value * p.scale);
    }
}

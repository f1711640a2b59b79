// A threadgroup norms one row.
#include "common/common.h"
#include "params.h"

enum NormSizes { MOST_SIMDS = 8 };

struct NormMemory {
    float squares[MOST_SIMDS];
};

template <typename T>
KERNEL void rms_norm(constant NormParams &p, const device T *x, const device uchar *weight,
                     device T *y, threadgroup NormMemory &memory, Place at) {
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
    for (int i = int(at.index); i < p.width; i += int(at.threads)) {
        const float gain = load_any(weight, p.weight.dtype, i * p.weight.stride[0]);
        store(y + i, to_float(x[i]) * factor * gain);
    }
}

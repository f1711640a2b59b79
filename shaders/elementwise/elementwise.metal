// add, multiply and the activations. A thread takes four neighbouring results, or a whole SIMD
// group does if they are sums along rows.
#include "activation.h"
#include "common/strided_floats.h"

inline long start_of(constant Operand &array, uint4 index) {
    return index.x * array.stride[0] + index.y * array.stride[1] + index.z * array.stride[2] +
           index.w * array.stride[3];
}

inline bool is_whole(constant Operand &array, int count) {
    return count == 4 && array.aligned && array.dtype == FLOAT32;
}

// The bits of `count` neighbours, from `offset` elements after `index`.
inline uint4 neighbours(const device uchar *base, constant Operand &array, uint4 index, long offset,
                        int count) {
    const StridedFloats run = strided_floats(base, array, start_of(array, index) + offset, 3);
    return is_whole(array, count) && offset % 4 == 0 ? quad_bits<FLOAT32>(run, 0, count)
                                                     : gather_bits(run, 0, count);
}

// `terms` and `factors` are the whole of x and times, of which `p` describes the first term.
KERNEL void elementwise(constant ElementwiseParams &p, const device uchar *terms,
                        const device uchar *factors, const device uchar *residual, device uchar *y,
                        Place at) {
    const uint own = p.sums_rows ? at.group.x * (at.threads / 32u) + at.simd
                                 : at.group.x * at.threads + at.index;
    const uint quads = (uint(p.shape[3]) + 3u) / 4u;
    const uint row = own / quads, plane = row / uint(p.shape[2]);
    const uint4 index = uint4(plane / uint(p.shape[1]), plane % uint(p.shape[1]),
                              row % uint(p.shape[2]), own % quads * 4u);
    if (index.x >= uint(p.shape[0]))
        return;
    const int count = min(4, p.shape[3] - int(index.w));
    const bool stores = !p.sums_rows || at.lane == 0u;

    uint4 addends = uint4(0u);
    if (p.residual.present && stores)
        addends = neighbours(residual, p.residual, index, 0, count);
    float4 sums = float4(0.0f);
    for (int i = p.sums_rows ? int(at.lane) : 0; i < p.terms; i += p.sums_rows ? 32 : 1) {
        const uint4 bits = neighbours(terms, p.x, index, i * p.x_step, count);
        float4 times = float4(1.0f);
        if (p.times.present)
            times = from_bits(neighbours(factors, p.times, index, i * p.times_step, count),
                              p.times.dtype);
        float4 values = from_bits(bits, p.x.dtype) * p.input_scale;
        UNROLL for (int j = 0; j < 4; ++j) values[j] = activated(p.activation, values[j]);
        sums = fma(values, times, sums);
    }
    if (p.sums_rows)
        sums = simd_sum(sums);
    sums = fma(sums, float4(p.scale), from_bits(addends, p.residual.dtype) + p.offset);
    if (stores && is_whole(p.y, count))
        store4((device float *)y + start_of(p.y, index), sums);
    else if (stores)
        store_quad<ANY_FLOAT>(y, p.y.dtype, start_of(p.y, index), p.y.stride[3], sums, count);
}

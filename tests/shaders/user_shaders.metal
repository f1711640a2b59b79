// Kernels as a user would write them, which between them cover the documented subset.
#include <metal_stdlib>
using namespace metal;

struct Affine {
    float scale;
    float shift;
    uint count;
};

kernel void affine(const device float *x [[buffer(0)]], device float *y [[buffer(1)]],
                   constant Affine &p [[buffer(2)]], uint i [[thread_position_in_grid]]) {
    if (i < p.count)
        y[i] = p.scale * x[i] + p.shift;
}

// Values of 8 and 4 bytes, a pointer to constants, and a slot that is left out.
kernel void constants(device uint *out [[buffer(0)]], constant uint2 &pair [[buffer(1)]],
                      constant uint &single [[buffer(3)]], constant uint *table [[buffer(4)]]) {
    out[0] = pair.x;
    out[1] = pair.y;
    out[2] = single;
    out[3] = table[1];
}

kernel void positions(device uint4 *out [[buffer(0)]], uint3 at [[thread_position_in_grid]],
                      uint3 size [[threads_per_grid]], uint3 group [[threadgroup_position_in_grid]],
                      uint index [[thread_index_in_threadgroup]],
                      ushort lane [[thread_index_in_simdgroup]],
                      ushort simd [[simdgroup_index_in_threadgroup]]) {
    out[(at.z * size.y + at.y) * size.x + at.x] =
        uint4(group.x + 10 * group.y + 100 * group.z, index, uint(lane), uint(simd));
}

kernel void row_sums(const device float4 *x [[buffer(0)]], device float *sums [[buffer(1)]],
                     uint row [[threadgroup_position_in_grid]],
                     uint index [[thread_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]],
                     uint simd [[simdgroup_index_in_threadgroup]]) {
    threadgroup float parts[4];
    const float part = simd_sum(dot(x[row * 128 + index], float4(1.0)));
    if (lane == 0)
        parts[simd] = part;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (index == 0)
        sums[row] = parts[0] + parts[1] + parts[2] + parts[3];
}

// Lanes from `count` on return early.
kernel void lanes(const device int *x [[buffer(0)]], device float *out [[buffer(1)]],
                  constant uint &count [[buffer(2)]], uint i [[thread_position_in_grid]]) {
    if (i >= count)
        return;
    const int n = x[i];
    const float f = float(n);
    device float *row = out + 16 * i;
    row[0] = simd_sum(f);
    row[1] = simd_max(f);
    row[2] = simd_min(f);
    row[3] = simd_sum(n);
    row[4] = simd_max(n);
    row[5] = simd_min(n);
    row[6] = simd_or(uint(n) & 0xffu);
    row[7] = simd_prefix_inclusive_sum(f);
    row[8] = simd_prefix_exclusive_sum(f);
    row[9] = simd_prefix_exclusive_sum(n);
    row[10] = simd_shuffle(float2(f, -f), ushort(count - 1 - i)).y;
    row[11] = simd_shuffle_xor(half(f), 1);
    row[12] = simd_broadcast_first(f);
    row[13] = popcount(uint((simd_vote::vote_t)simd_ballot(n > 0)));
    row[14] = simd_all(n > -1000);
    row[15] = simd_any(n > 1000);
}

kernel void histogram(const device uint *x [[buffer(0)]], device atomic_uint *counts [[buffer(1)]],
                      uint i [[thread_position_in_grid]],
                      uint index [[thread_index_in_threadgroup]]) {
    threadgroup atomic_uint bins[16];
    if (index < 16)
        atomic_store_explicit(&bins[index], 0, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    atomic_fetch_add_explicit(&bins[x[i] % 16], 1, memory_order_relaxed);
    atomic_fetch_max_explicit(&counts[16], x[i], memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (index < 16) {
        const uint count = atomic_load_explicit(&bins[index], memory_order_relaxed);
        atomic_fetch_add_explicit(&counts[index], count, memory_order_relaxed);
    }
}

constant float4 WEIGHTS = float4(1.0, 2.0, 3.0, 4.0);
constant half QUARTER = 0.25h;

struct Corner {
    float2 wy; // a member, named like a swizzle below
};

#define SAME(x) (x)

kernel void vectors(const device float4 *x [[buffer(0)]], device float4 *out [[buffer(1)]],
                    uint i [[thread_position_in_grid]]) {
    const float4 v = x[i];
    const Corner corner = {v.zw};
    float4 mixed = v;
    mixed.xz = v.wy;
    mixed.yw += corner.wy;
    device float4 *row = out + 10 * i;
    row[0] = SAME(v.wzyx) * WEIGHTS;
    row[1] = mixed;
    row[2] = select(v, -v, v < 0.0);
    row[3] = clamp(v, -0.5, 0.5);
    row[4] = float4(v.xy, exp(v.z), fast::exp(v.w));
    row[5] = precise::tanh(v) + rsqrt(fma(v, v, float4(1.0)));
    row[6] = float4(half4(v) * QUARTER + 1.0h);
    row[7] = float4(int4(floor(v * 4.0)) >> 1);
    row[8] = float4(as_type<uint4>(v) >> 31);
    row[9] = float4(any(v > 1.0), all(isfinite(v)), float(bfloat(v.x)), max(v.x, v.y) + QUARTER);
}

// x is {2^-70, 1 + 2^-12, -1 - 2^-11, 2^24}.
kernel void arithmetic(const device float *x [[buffer(0)]], device float *out [[buffer(1)]]) {
    out[0] = x[0] * x[0];
    out[1] = fma(x[1], x[1], x[2]);
    out[2] = (x[3] + 1.0) - x[3];
    out[3] = numeric_limits<float>::infinity();
    out[4] = clz(uint(x[3])) + 100 * ctz(uint(x[3]));
}

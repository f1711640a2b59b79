// Strided runs of floats of any type.
//
// Loading and converting are separate, so that a thread can start all its loads before it waits for
// the first. In a kernel that takes two microseconds, each such wait shows.
#pragma once

#include "loads.h"

// As the `Type` of a kernel: its arrays have any float types and any layouts. A Dtype instead says
// that they have that type and the usual layout, which the planner has checked.
#define ANY_FLOAT (-1)

struct StridedFloats {
    const device uchar *base;
    long start, step; // in bytes
    long gap;         // from this run to its neighbour
    int dtype;
};

// The elements of an operand along `axis` from element `first`, with neighbours along `across`.
template <int Type>
inline StridedFloats strided_floats(const device uchar *base, constant Operand &operand, long first,
                                    int axis, int across) {
    const int dtype = Type == ANY_FLOAT ? operand.dtype : Type;
    const int size = float_size(dtype);
    return {base, first * size, operand.stride[axis] * size, operand.stride[across] * size, dtype};
}

inline StridedFloats strided_floats(const device uchar *base, constant Operand &operand, long first,
                                    int axis) {
    return strided_floats<ANY_FLOAT>(base, operand, first, axis, axis);
}

inline void store_bits(device uchar *at, int dtype, uint bits) {
    if (dtype == FLOAT32)
        *(device uint *)at = bits;
    else
        *(device ushort *)at = ushort(bits);
}

inline uint bits_at(StridedFloats run, long index) {
    return load_bits(run.base + (run.start + index * run.step), run.dtype);
}

inline float value_at(StridedFloats run, long index) {
    return from_bits(bits_at(run, index), run.dtype);
}

// One element of each of `count` neighbours, 1 to 4. The last is repeated to fill the vector.
inline uint4 gather_bits(StridedFloats run, long index, int count) {
    const device uchar *at = run.base + (run.start + index * run.step);
    uint4 bits;
    UNROLL for (int i = 0; i < 4; ++i) {
        bits[i] = load_bits(at, run.dtype);
        at += i + 1 < count ? run.gap : 0;
    }
    return bits;
}

inline float4 from_bits(uint4 bits, int dtype) {
    return float4(from_bits(bits.x, dtype), from_bits(bits.y, dtype), from_bits(bits.z, dtype),
                  from_bits(bits.w, dtype));
}

// As gather_bits, but by one load in the usual layout. Only from_quad can read the result.
template <int Type>
inline uint4 quad_bits(StridedFloats run, long index, int count) {
    const device uchar *at = run.base + (run.start + index * run.step);
    if (Type == ANY_FLOAT)
        return gather_bits(run, index, count);
    return Type == FLOAT32 ? *(const device uint4 *)at : uint4(*(const device uint2 *)at, 0u, 0u);
}

// As quad_bits, for a load that must stay before the next `issue_fetches`.
template <int Type>
inline uint4 fetch_quad(StridedFloats run, long index, int count) {
    if (Type == ANY_FLOAT)
        return gather_bits(run, index, count);
    return fetch_bytes<4 * float_size(Type)>(run.base + (run.start + index * run.step));
}

template <int Type>
inline float4 from_quad(uint4 bits, int dtype) {
    if (Type == FLOAT16)
        return float4(float2(as_type<half2>(bits.x)), float2(as_type<half2>(bits.y)));
    if (Type == BFLOAT16)
        return as_type<float4>(
            uint4(bits.x << 16, bits.x & 0xffff0000u, bits.y << 16, bits.y & 0xffff0000u));
    return from_bits(bits, Type == FLOAT32 ? Type : dtype);
}

// Stores four elements of dtype Type, given as their bits, to an aligned address.
template <int Type>
inline void store_quad_bits(device uchar *at, uint4 bits) {
    if (Type == FLOAT32)
        *(device uint4 *)at = bits;
    else
        *(device uint2 *)at = uint2(bits.x | (bits.y << 16), bits.z | (bits.w << 16));
}

// Stores `count` values, `gap` elements apart. In the usual layout they are four, and adjacent.
template <int Type>
inline void store_quad(device uchar *array, int dtype, long at, long gap, float4 values,
                       int count) {
    if (Type == FLOAT32)
        store4((device float *)array + at, values);
    if (Type == FLOAT16)
        store4((device half *)array + at, values);
    if (Type == BFLOAT16)
        store4((device bf16 *)array + at, values);
    UNROLL for (int i = 0; i < 4; ++i) if (Type == ANY_FLOAT && i < count)
        store_any(array, dtype, at + i * gap, values[i]);
}

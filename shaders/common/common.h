// What every shader starts from: the kernel form, and conversions between storage types and float.
#pragma once

#include <metal_stdlib>

#include "operand.h"

using namespace metal;

// Marks a function for which entry points are generated (_shading/kernels.py). Its arguments are a
// `constant` parameter struct, `device` pointers (const unless written), optionally one
// `threadgroup` struct, and a Place.
#define KERNEL inline

// Before a loop.
#ifdef __CUDACC_RTC__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define UNROLL _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#endif

// Where a thread stands. Threadgroups are one-dimensional, and made of whole 32-lane SIMD groups.
struct Place {
    uint3 group;  // the threadgroup's position in the grid
    uint index;   // of the thread in its threadgroup
    uint lane;    // of the thread in its SIMD group
    uint simd;    // of the SIMD group in its threadgroup
    uint threads; // per threadgroup; a constant once the kernel is inlined
};

// bfloat16 is held as its bits, which also serves GPUs that lack the type.
typedef ushort bf16;

inline float to_float(float x) {
    return x;
}
inline float to_float(half x) {
    return float(x);
}
inline float to_float(bf16 x) {
    return as_type<float>(uint(x) << 16);
}

// Rounds to nearest, ties to even.
inline bf16 to_bf16(float x) {
    const uint bits = as_type<uint>(x);
    return isnan(x) ? bf16(0x7fc0) : bf16((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

inline void store(device float *at, float x) {
    *at = x;
}
inline void store(device half *at, float x) {
    *at = half(x);
}
inline void store(device bf16 *at, float x) {
    *at = to_bf16(x);
}

// Four adjacent elements, from an address aligned to all four.
inline float4 load4(const device float *at) {
    return *(const device float4 *)at;
}
inline float4 load4(const device half *at) {
    return float4(*(const device half4 *)at);
}
inline float4 load4(const device bf16 *at) {
    const uint2 bits = *(const device uint2 *)at;
    return float4(as_type<float>(bits.x << 16), as_type<float>(bits.x & 0xffff0000u),
                  as_type<float>(bits.y << 16), as_type<float>(bits.y & 0xffff0000u));
}

inline void store4(device float *at, float4 x) {
    *(device float4 *)at = x;
}
inline void store4(device half *at, float4 x) {
    *(device half4 *)at = half4(x);
}
inline void store4(device bf16 *at, float4 x) {
    *(device uint2 *)at = uint2(uint(to_bf16(x.x)) | (uint(to_bf16(x.y)) << 16),
                                uint(to_bf16(x.z)) | (uint(to_bf16(x.w)) << 16));
}

// Small operands choose their float type at run time, so that they add no instantiations. A thread
// stalls at the first use of a load, so a kernel that reads many loads all their bits, and only
// then converts them.
inline uint load_bits(const device uchar *at, int dtype) {
    return dtype == FLOAT32 ? *(const device uint *)at : uint(*(const device ushort *)at);
}

// An element's bits, or those of 0 if it is not `wanted`.
inline uint load_bits(const device uchar *base, int dtype, long index, bool wanted) {
    uint bits = 0;
    if (wanted && dtype == FLOAT32)
        bits = ((const device uint *)base)[index];
    if (wanted && dtype != FLOAT32)
        bits = ((const device ushort *)base)[index];
    return bits;
}

inline float from_bits(uint bits, int dtype) {
    const float wide = as_type<float>(bits << (dtype == FLOAT32 ? 0 : 16));
    return dtype == FLOAT16 ? float(as_type<half>(ushort(bits))) : wide;
}

inline float load_any(const device uchar *base, int dtype, long index) {
    // A float32 needs no conversion, so on this branch nothing waits for its load.
    if (dtype == FLOAT32)
        return ((const device float *)base)[index];
    return from_bits(((const device ushort *)base)[index], dtype);
}

inline void store_any(device uchar *base, int dtype, long index, float x) {
    if (dtype == FLOAT32)
        store((device float *)base + index, x);
    else if (dtype == FLOAT16)
        store((device half *)base + index, x);
    else
        store((device bf16 *)base + index, x);
}

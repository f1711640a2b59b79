// Vectors of one register's width, and the operations on them that C++ has no operator for.
//
// F32, I32 and U32 are the compiler's vector types: they have arithmetic, bit operators and [lane],
// and accept a scalar on either side. A comparison gives an I32 mask of 0 and -1. A cast between
// two of them keeps the bits.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(MRT_ISA_AVX2) || defined(MRT_ISA_AVX512)
// gcc 12 warns about the undefined operands inside its own AVX-512 functions.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(MRT_ISA_NEON)
#include <arm_neon.h>
#endif

#define MRT_INLINE inline __attribute__((always_inline))
#define MRT_INLINE_LAMBDA __attribute__((always_inline))
#define MRT_NOINLINE __attribute__((noinline))
// Before a loop of constant length whose arrays must live in registers.
#ifdef __clang__
#define MRT_UNROLL _Pragma("unroll")
#define MRT_NO_UNROLL _Pragma("nounroll")
#else
#define MRT_UNROLL _Pragma("GCC unroll 32")
#define MRT_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace {

#if defined(MRT_ISA_AVX512)
constexpr int LANES = 16;
#elif defined(MRT_ISA_AVX2)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
#if defined(__aarch64__) || defined(MRT_ISA_AVX512)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif
constexpr float INF = __builtin_inff();

typedef float F32 __attribute__((vector_size(4 * LANES)));
typedef int32_t I32 __attribute__((vector_size(4 * LANES)));
typedef uint32_t U32 __attribute__((vector_size(4 * LANES)));

template <typename To, typename From>
MRT_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

MRT_INLINE F32 splat(float x) {
    return x - F32{};
}
MRT_INLINE I32 splat(int32_t x) {
    return x - I32{};
}
MRT_INLINE U32 splat(uint32_t x) {
    return x - U32{};
}

// Keeps the compiler from loading `x` afresh for each use, as x86 allows, where loads are scarce.
MRT_INLINE F32 in_register(F32 x) {
#ifdef __x86_64__
    __asm__("" : "+v"(x));
#endif
    return x;
}

// 0, 1, 2, ...
MRT_INLINE I32 lane_index() {
#if defined(MRT_ISA_AVX512)
    return I32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif defined(MRT_ISA_AVX2)
    return I32{0, 1, 2, 3, 4, 5, 6, 7};
#else
    return I32{0, 1, 2, 3};
#endif
}

// The mask of the first `count` >= 0 lanes.
MRT_INLINE I32 first_lanes(int64_t count) {
    return lane_index() < int32_t(count < LANES ? count : LANES);
}

MRT_INLINE F32 to_float(I32 x) {
    return __builtin_convertvector(x, F32);
}

template <typename Vector>
MRT_INLINE Vector select(I32 mask, Vector yes, Vector no) {
#if defined(MRT_ISA_AVX512)
    return mask != 0 ? yes : no;
#elif defined(MRT_ISA_AVX2)
    return Vector(_mm256_blendv_ps(__m256(no), __m256(yes), __m256(mask)));
#else
    return Vector((I32(yes) & mask) | (I32(no) & ~mask));
#endif
}

// For scalars and vectors. If either is NaN the result is `b`, so max(x, best) ignores a NaN x.
template <typename T>
MRT_INLINE constexpr T max(T a, T b) {
    return a > b ? a : b;
}
template <typename T>
MRT_INLINE constexpr T min(T a, T b) {
    return a < b ? a : b;
}
#if defined(MRT_ISA_AVX512)
MRT_INLINE F32 max(F32 a, F32 b) {
    return _mm512_max_ps(a, b);
}
MRT_INLINE F32 min(F32 a, F32 b) {
    return _mm512_min_ps(a, b);
}
#elif defined(MRT_ISA_AVX2)
MRT_INLINE F32 max(F32 a, F32 b) {
    return _mm256_max_ps(a, b);
}
MRT_INLINE F32 min(F32 a, F32 b) {
    return _mm256_min_ps(a, b);
}
#endif

MRT_INLINE F32 abs(F32 x) {
    return F32(I32(x) & 0x7fffffff);
}

// a * b + c. It rounds twice on the baseline, where fusing would be a slow library call.
MRT_INLINE F32 mul_add(F32 a, F32 b, F32 c) {
#if defined(MRT_ISA_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(MRT_ISA_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(MRT_ISA_NEON)
    return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#else
    return a * b + c;
#endif
}
MRT_INLINE F32 mul_add(F32 a, float b, F32 c) {
    return mul_add(a, splat(b), c);
}
// Rounds as one lane of the vector form does.
MRT_INLINE float mul_add(float a, float b, float c) {
#ifdef MRT_ISA_BASELINE
    return a * b + c;
#else
    return __builtin_fmaf(a, b, c);
#endif
}

// Bit i is set if lane i of the mask is.
MRT_INLINE uint32_t mask_bits(I32 mask) {
#if defined(MRT_ISA_AVX512)
    return _mm512_movepi32_mask(__m512i(mask));
#elif defined(MRT_ISA_AVX2)
    return uint32_t(_mm256_movemask_ps(__m256(mask)));
#elif defined(MRT_ISA_NEON)
    return vaddvq_u32(uint32x4_t(mask & I32{1, 2, 4, 8}));
#elif defined(__x86_64__)
    return uint32_t(__builtin_ia32_movmskps(F32(mask)));
#else
    return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

// The lanes of a, then of b, are numbered from 0.
template <int... I, typename Vector>
MRT_INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, I32{I...});
#endif
}

#ifdef MRT_ISA_AVX512
// Lane i takes the lane of a or b that from[i] names, numbered as for `shuffle`.
template <typename Vector>
MRT_INLINE Vector permute(Vector a, Vector b, I32 from) {
    return Vector(_mm512_permutex2var_ps(__m512(a), __m512i(from), __m512(b)));
}

// Transposes four vectors, taken as 4 x 4 blocks of four lanes each.
MRT_INLINE void transpose_blocks(F32 &w, F32 &x, F32 &y, F32 &z) {
    const F32 a = _mm512_shuffle_f32x4(w, x, 0x44), b = _mm512_shuffle_f32x4(y, z, 0x44);
    const F32 c = _mm512_shuffle_f32x4(w, x, 0xee), d = _mm512_shuffle_f32x4(y, z, 0xee);
    w = _mm512_shuffle_f32x4(a, b, 0x88), x = _mm512_shuffle_f32x4(a, b, 0xdd);
    y = _mm512_shuffle_f32x4(c, d, 0x88), z = _mm512_shuffle_f32x4(c, d, 0xdd);
}
#endif

// Combines all lanes by halving, in a fixed order.
template <typename Vector, typename Combine>
MRT_INLINE auto reduce(Vector x, Combine combine) {
#if defined(MRT_ISA_AVX512)
    MRT_UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x = combine(x, permute(x, x, lane_index() ^ distance));
    return x[0];
#elif defined(MRT_ISA_AVX2)
    x = combine(x, shuffle<4, 5, 6, 7, 0, 1, 2, 3>(x, x));
    x = combine(x, shuffle<2, 3, 0, 1, 6, 7, 4, 5>(x, x));
    return combine(x, shuffle<1, 0, 3, 2, 5, 4, 7, 6>(x, x))[0];
#else
    x = combine(x, shuffle<2, 3, 0, 1>(x, x));
    return combine(x, shuffle<1, 0, 3, 2>(x, x))[0];
#endif
}
template <typename Vector>
MRT_INLINE auto reduce_sum(Vector x) {
    return reduce(x, [](Vector a, Vector b) { return a + b; });
}
// No lane may be NaN.
template <typename Vector>
MRT_INLINE auto reduce_max(Vector x) {
    return reduce(x, [](Vector a, Vector b) { return max(a, b); });
}
template <typename Vector>
MRT_INLINE auto reduce_min(Vector x) {
    return reduce(x, [](Vector a, Vector b) { return min(a, b); });
}

// Transposes each 4 x 4 block of four rows.
MRT_INLINE void transpose_quads(F32 *rows) {
#if defined(MRT_ISA_AVX512)
    const auto low = [](F32 a, F32 b) { return F32(_mm512_unpacklo_ps(a, b)); };
    const auto high = [](F32 a, F32 b) { return F32(_mm512_unpackhi_ps(a, b)); };
#elif defined(MRT_ISA_AVX2)
    const auto low = [](F32 a, F32 b) { return shuffle<0, 8, 1, 9, 4, 12, 5, 13>(a, b); };
    const auto high = [](F32 a, F32 b) { return shuffle<2, 10, 3, 11, 6, 14, 7, 15>(a, b); };
#else
    const auto low = [](F32 a, F32 b) { return shuffle<0, 4, 1, 5>(a, b); };
    const auto high = [](F32 a, F32 b) { return shuffle<2, 6, 3, 7>(a, b); };
#endif
    const F32 a = low(rows[0], rows[2]), b = low(rows[1], rows[3]);
    const F32 c = high(rows[0], rows[2]), d = high(rows[1], rows[3]);
    rows[0] = low(a, b), rows[1] = high(a, b), rows[2] = low(c, d), rows[3] = high(c, d);
}

MRT_INLINE void transpose(F32 (&rows)[LANES]) {
    transpose_quads(rows);
#if defined(MRT_ISA_AVX512)
    transpose_quads(rows + 4), transpose_quads(rows + 8), transpose_quads(rows + 12);
    MRT_UNROLL
    for (int i = 0; i < 4; ++i)
        transpose_blocks(rows[i], rows[i + 4], rows[i + 8], rows[i + 12]);
#elif defined(MRT_ISA_AVX2)
    transpose_quads(rows + 4);
    MRT_UNROLL
    for (int i = 0; i < 4; ++i) {
        const F32 a = rows[i], b = rows[i + 4];
        rows[i] = _mm256_permute2f128_ps(a, b, 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(a, b, 0x31);
    }
#endif
}

} // namespace

// Vectors of one register's width, and the operations on them that C++ has no operator for.
//
// F32, I32 and U32 are the compiler's vector types: they have arithmetic, bit operators and [lane],
// and accept a scalar on either side. A comparison gives an I32 mask of 0 and -1. A cast between
// two of them keeps the bits.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(MRT_ISA_AVX2)
#include <immintrin.h>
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

#ifdef MRT_ISA_AVX2
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
#ifdef __aarch64__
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
    __asm__("" : "+x"(x));
#endif
    return x;
}

// 0, 1, 2, ...
MRT_INLINE I32 lane_index() {
#ifdef MRT_ISA_AVX2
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
#if defined(MRT_ISA_AVX2)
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
#ifdef MRT_ISA_AVX2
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
#if defined(MRT_ISA_AVX2)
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
#if defined(MRT_ISA_AVX2)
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

// Combines all lanes by halving, in a fixed order.
template <typename Vector, typename Combine>
MRT_INLINE auto reduce(Vector x, Combine combine) {
#ifdef MRT_ISA_AVX2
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
#ifdef MRT_ISA_AVX2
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
#ifdef MRT_ISA_AVX2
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

// Loads and stores that convert between the storage types and float. Addresses need only their
// element's alignment. A form that takes `count` >= 0 touches min(count, LANES) elements, and no
// memory beyond them.
#pragma once

#include "vector.h"

#include "common/operand.h"

namespace {

struct Half {
    uint16_t bits;
};
struct Bfloat {
    uint16_t bits;
};

typedef uint16_t U16 __attribute__((vector_size(2 * LANES)));

template <typename Vector>
MRT_INLINE Vector load_bits(const void *at) {
    Vector x;
    __builtin_memcpy(&x, at, sizeof x);
    return x;
}
template <typename Vector>
MRT_INLINE void store_bits(void *at, Vector x) {
    __builtin_memcpy(at, &x, sizeof x);
}

// The address is an integer, since it need not lie in any array.
MRT_INLINE void prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void *>(address));
}

// Only into the second cache, which can await more lines at once than the first.
MRT_INLINE void prefetch_far(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void *>(address), 0, 2);
}

MRT_INLINE U32 load_widened(const void *at) {
#if defined(MRT_ISA_AVX512)
    return U32(_mm512_cvtepu16_epi32(load_bits<__m256i>(at)));
#elif defined(MRT_ISA_AVX2)
    return U32(_mm256_cvtepu16_epi32(load_bits<__m128i>(at)));
#elif defined(MRT_ISA_NEON)
    return U32(vmovl_u16(load_bits<uint16x4_t>(at)));
#else
    return __builtin_convertvector(load_bits<U16>(at), U32);
#endif
}

// Every lane must be below 65536.
MRT_INLINE void store_narrowed(void *at, U32 x) {
#if defined(MRT_ISA_AVX512)
    store_bits(at, _mm512_cvtepi32_epi16(__m512i(x)));
#elif defined(MRT_ISA_AVX2)
    const __m256i bits = __m256i(x);
    store_bits(at,
               _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
#else
    store_bits(at, __builtin_convertvector(x, U16));
#endif
}

MRT_INLINE F32 load(const float *at) {
    return load_bits<F32>(at);
}
MRT_INLINE I32 load(const int32_t *at) {
    return load_bits<I32>(at);
}
MRT_INLINE U32 load(const uint32_t *at) {
    return load_bits<U32>(at);
}
MRT_INLINE F32 load(const Bfloat *at) {
    return F32(load_widened(at) << 16);
}
MRT_INLINE F32 load(const Half *at) {
#if defined(MRT_ISA_AVX512)
    return _mm512_cvtph_ps(load_bits<__m256i>(at));
#elif defined(MRT_ISA_AVX2)
    return _mm256_cvtph_ps(load_bits<__m128i>(at));
#elif defined(MRT_ISA_NEON)
    return F32(vcvt_f32_f16(load_bits<float16x4_t>(at)));
#else
    const U32 bits = load_widened(at);
    const I32 size = I32(bits & 0x7fff);
    const I32 normal = (size << 13) + (112 << 23);
    const I32 wide = select(size < 0x400, I32(to_float(size) * 0x1p-24f), normal);
    return F32(U32(wide | ((size >= 0x7c00) & 0x7f800000)) | (bits & 0x8000) << 16);
#endif
}

MRT_INLINE void store(float *at, F32 x) {
    store_bits(at, x);
}
MRT_INLINE void store(int32_t *at, I32 x) {
    store_bits(at, x);
}
MRT_INLINE void store(uint32_t *at, U32 x) {
    store_bits(at, x);
}
// Both round to nearest, ties to even.
MRT_INLINE void store(Bfloat *at, F32 x) {
    const U32 bits = U32(x), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store_narrowed(at, select(x == x, rounded, splat(0x7fc0u)));
}
MRT_INLINE void store(Half *at, F32 x) {
#if defined(MRT_ISA_AVX512)
    store_bits(at, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(MRT_ISA_AVX2)
    store_bits(at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(MRT_ISA_NEON)
    store_bits(at, vcvt_f16_f32(float32x4_t(x)));
#else
    const U32 size = U32(abs(x));
    // Floats just above 0.5 are spaced as the subnormal halves are, so the sum does the rounding.
    const U32 subnormal = U32(abs(x) + 0.5f) - U32(splat(0.5f));
    const U32 normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const U32 finite = select(abs(x) < 0x1p-14f, subnormal, normal);
    const U32 special = select(x == x, splat(0x7c00u), splat(0x7e00u));
    store_narrowed(at, select(abs(x) < 65536.f, finite, special) | (U32(x) >> 16 & 0x8000));
#endif
}

MRT_INLINE float to_float(float x) {
    return x;
}
MRT_INLINE float to_float(Bfloat x) {
    return bit_cast<float>(uint32_t(x.bits) << 16);
}
MRT_INLINE float to_float(Half x) {
    const Half lanes[LANES] = {x};
    return load(lanes)[0];
}

// Elements `stride` apart. The other lanes are zero.
template <typename T>
MRT_NOINLINE auto gather(const T *at, int64_t stride, int64_t count) {
    T lanes[LANES] = {};
    for (int i = 0; i < LANES && i < count; ++i)
        lanes[i] = at[i * stride];
    return load(lanes);
}
template <typename T, typename Vector>
MRT_NOINLINE void scatter(T *at, int64_t stride, Vector x, int64_t count) {
    T lanes[LANES];
    store(lanes, x);
    for (int i = 0; i < LANES && i < count; ++i)
        at[i * stride] = lanes[i];
}

// Fewer than LANES floats, perhaps none, without a call that would spill a loop's registers.
MRT_INLINE F32 load_few(const float *at, int64_t count) {
#if defined(MRT_ISA_AVX512)
    return _mm512_maskz_loadu_ps(__mmask16(mask_bits(lane_index() < int32_t(count))), at);
#elif defined(MRT_ISA_AVX2)
    return _mm256_maskload_ps(at, __m256i(lane_index() < int32_t(count)));
#else
    return F32{count > 0 ? at[0] : 0, count > 1 ? at[1] : 0, count > 2 ? at[2] : 0, 0};
#endif
}
MRT_INLINE void store_few(float *at, F32 x, int64_t count) {
#if defined(MRT_ISA_AVX512)
    _mm512_mask_storeu_ps(at, __mmask16(mask_bits(lane_index() < int32_t(count))), x);
#elif defined(MRT_ISA_AVX2)
    if (count > 0)
        _mm256_maskstore_ps(at, __m256i(lane_index() < int32_t(count)), x);
#else
    MRT_UNROLL
    for (int i = 0; i < LANES - 1; ++i)
        if (i < count)
            at[i] = x[i];
#endif
}

template <typename T>
MRT_INLINE auto load(const T *at, int64_t count, int64_t stride = 1) {
    return __builtin_expect(count >= LANES && stride == 1, 1) ? load(at)
                                                              : gather(at, stride, count);
}
template <typename T, typename Vector>
MRT_INLINE void store(T *at, Vector x, int64_t count, int64_t stride = 1) {
    if (__builtin_expect(count >= LANES && stride == 1, 1))
        store(at, x);
    else
        scatter(at, stride, x, count);
}

// Element [i][j] of the source becomes [j][i] of the target. `length` >= LANES, and `lines` is a
// multiple of it.
template <typename From, typename To>
MRT_INLINE void transpose_lines(const From *from, int64_t from_pitch, int64_t lines, int64_t length,
                                To *to, int64_t to_pitch) {
    for (int64_t i = 0; i < lines; i += LANES) {
        for (int64_t next = 0; next < length; next += LANES) {
            const int64_t j = min(next, length - LANES); // the last block overlaps its neighbour
            F32 x[LANES];
            MRT_UNROLL
            for (int l = 0; l < LANES; ++l)
                x[l] = load(from + (i + l) * from_pitch + j);
            transpose(x);
            MRT_UNROLL
            for (int l = 0; l < LANES; ++l)
                store(to + (j + l) * to_pitch + i, x[l]);
        }
    }
}

// Returns body(T{}), where T is the storage type of a float dtype.
template <typename Body>
MRT_INLINE auto with_dtype(int dtype, const Body &body) {
    return dtype == FLOAT32 ? body(float{}) : dtype == FLOAT16 ? body(Half{}) : body(Bfloat{});
}

// These choose their float type at run time, so that small operands add no instantiations.
MRT_INLINE float load_any(const void *base, int dtype, int64_t index) {
    return with_dtype(dtype, [&](auto type) {
        return to_float(static_cast<const decltype(type) *>(base)[index]);
    });
}

MRT_INLINE F32 load_any(const void *base, int dtype, int64_t index, int64_t count,
                        int64_t stride = 1) {
    if (dtype == FLOAT32)
        return load(static_cast<const float *>(base) + index, count, stride);
    if (dtype == FLOAT16)
        return load(static_cast<const Half *>(base) + index, count, stride);
    return load(static_cast<const Bfloat *>(base) + index, count, stride);
}

MRT_INLINE void store_any(void *base, int dtype, int64_t index, F32 x, int64_t count,
                          int64_t stride = 1) {
    if (dtype == FLOAT32)
        store(static_cast<float *>(base) + index, x, count, stride);
    else if (dtype == FLOAT16)
        store(static_cast<Half *>(base) + index, x, count, stride);
    else
        store(static_cast<Bfloat *>(base) + index, x, count, stride);
}

// Adjacent vectors, each of `count` elements, for the price of one choice of type.
template <int N>
MRT_INLINE void load_vectors(const void *base, int dtype, int64_t index, F32 (&x)[N],
                             int64_t count = LANES) {
    with_dtype(dtype, [&](auto type) MRT_INLINE_LAMBDA {
        MRT_UNROLL
        for (int i = 0; i < N; ++i)
            x[i] = load(static_cast<const decltype(type) *>(base) + index + i * LANES, count);
    });
}

template <int N>
MRT_INLINE void store_vectors(void *base, int dtype, int64_t index, const F32 (&x)[N],
                              int64_t count = LANES) {
    with_dtype(dtype, [&](auto type) MRT_INLINE_LAMBDA {
        MRT_UNROLL
        for (int i = 0; i < N; ++i)
            store(static_cast<decltype(type) *>(base) + index + i * LANES, x[i], count);
    });
}

} // namespace

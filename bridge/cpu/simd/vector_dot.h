// Vectors as four bytes a lane, and their integer dot products. A family of kernels that includes
// this is built with the dot-product instructions.
#pragma once

// How `dot_bytes` reads weights that use all 8 bits. Only VNNI takes them unsigned.
#ifdef MRT_ISA_AVX512
constexpr bool SIGNED_BYTES = false;
#else
constexpr bool SIGNED_BYTES = true;
#endif

// Adds to each lane the four bytes of w[q] times x[4q..4q+3], for each q < N. The bytes of w are
// below 2^BITS, and no x is -128. N is 4 or 8.
template <int BITS, int N>
MRT_INLINE I32 dot_bytes(I32 sum, const U32 *w, const int8_t *x) {
#if defined(MRT_ISA_AVX512)
    MRT_UNROLL
    for (int q = 0; q < N; ++q) {
        const I32 four = splat(load_bits<int32_t>(x + 4 * q));
        sum = I32(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w[q]), __m512i(four)));
    }
#elif defined(MRT_ISA_AVX2)
    constexpr int RUN = min(N, BITS < 8 ? 128 >> BITS : 1); // the products whose sum fits 16 bits
    MRT_UNROLL
    for (int first = 0; first < N; first += RUN) {
        __m256i pairs = {};
        MRT_UNROLL
        for (int q = first; q < first + RUN; ++q) {
            __m256i a = __m256i(w[q]), b = __m256i(splat(load_bits<int32_t>(x + 4 * q)));
            if constexpr (BITS == 8)
                b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(a, b));
        }
        sum += I32(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
#elif defined(MRT_ISA_NEON)
    MRT_UNROLL
    for (int q = 0; q < N; q += 4) {
        const int8x16_t sixteen = vld1q_s8(x + 4 * q);
        sum = I32(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(w[q]), sixteen, 0));
        sum = I32(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(w[q + 1]), sixteen, 1));
        sum = I32(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(w[q + 2]), sixteen, 2));
        sum = I32(vdotq_laneq_s32(int32x4_t(sum), int8x16_t(w[q + 3]), sixteen, 3));
    }
#else
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    const auto even = [](U32 bytes) { return Shorts(bytes << 8) >> 8; };
    const auto odd = [](U32 bytes) { return Shorts(bytes) >> 8; };
    MRT_UNROLL
    for (int q = 0; q < N; ++q) {
        const U32 four = splat(load_bits<uint32_t>(x + 4 * q));
        const U32 pairs = U32(even(w[q]) * even(four) + odd(w[q]) * odd(four));
        sum += (I32(pairs << 16) >> 16) + (I32(pairs) >> 16);
    }
#endif
    return sum;
}

// Each byte, which must be below 16, becomes that entry of the table.
MRT_INLINE U32 look_up_bytes(const int8_t (&table)[16], U32 indices) {
#if defined(MRT_ISA_AVX512)
    const __m512i entries = _mm512_broadcast_i32x4(load_bits<__m128i>(table));
    return U32(_mm512_shuffle_epi8(entries, __m512i(indices)));
#elif defined(MRT_ISA_AVX2)
    const __m256i entries = _mm256_broadcastsi128_si256(load_bits<__m128i>(table));
    return U32(_mm256_shuffle_epi8(entries, __m256i(indices)));
#elif defined(MRT_ISA_NEON)
    return U32(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
#else
    uint8_t bytes[4 * LANES];
    store_bits(bytes, indices);
    MRT_NO_UNROLL
    for (uint8_t &byte : bytes)
        byte = table[byte];
    return load_bits<U32>(bytes);
#endif
}

// LANES signed bytes, one a lane.
MRT_INLINE I32 load_bytes(const void *at) {
#if defined(MRT_ISA_AVX512)
    return I32(_mm512_cvtepi8_epi32(load_bits<__m128i>(at)));
#elif defined(MRT_ISA_AVX2)
    return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(at))));
#else
    return I32(splat(load_bits<uint32_t>(at)) << U32{24, 16, 8, 0}) >> 24;
#endif
}

// The low byte of each lane.
MRT_INLINE void store_bytes(void *at, I32 x) {
#if defined(MRT_ISA_AVX512)
    store_bits(at, _mm512_cvtepi32_epi8(__m512i(x)));
#elif defined(MRT_ISA_AVX2)
    const __m256i low = __m256i(x & 0xff);
    const __m128i shorts =
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    store_bits(at, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
#elif defined(MRT_ISA_NEON)
    const int16x4_t shorts = vmovn_s32(int32x4_t(x));
    store_bits(at, vget_lane_s32(int32x2_t(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
#else
    typedef int8_t Bytes __attribute__((vector_size(LANES)));
    store_bits(at, __builtin_convertvector(x, Bytes));
#endif
}

// The 16-bit floats in the low and the high half of each lane.
MRT_INLINE void split_halves(U32 pairs, F32 &low, F32 &high) {
#if defined(MRT_ISA_AVX2)
    const __m256i packed = _mm256_packus_epi32(__m256i(pairs & 0xffff), __m256i(pairs >> 16));
    const __m256i sorted = _mm256_permute4x64_epi64(packed, 0xd8);
    low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
#else
    Half lanes[2][LANES];
    store_narrowed(lanes[0], pairs & 0xffff), store_narrowed(lanes[1], pairs >> 16);
    low = load(lanes[0]), high = load(lanes[1]);
#endif
}

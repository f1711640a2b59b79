/* Loops that run at one core's limits. They are built for the machine that runs the benchmarks. */
#include <stddef.h>
#ifdef __x86_64__
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#ifdef __AVX512F__
#define BYTES 64
#elif defined __AVX__
#define BYTES 32
#else
#define BYTES 16
#endif
#ifdef __aarch64__
#define CHAINS 24
#else
#define CHAINS 12
#endif

typedef float vector __attribute__((vector_size(BYTES)));

/* Each returns the bytes that it moved, or the operations that it did. */

double read_memory(vector *data, size_t size, long repeats) {
    vector sums[8] = {0};
    for (long r = 0; r < repeats; r++)
        for (size_t i = 0; i + 8 <= size / BYTES; i += 8)
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++)
                sums[j] += data[i + j];
    for (int j = 0; j < 8; j++)
        data[j] = sums[j];
    return (double)size * repeats;
}

/* Memory serves a few prefetched streams faster than one. */
double read_streams(vector *data, size_t size, long repeats) {
    const size_t each = size / BYTES / 4;
    vector sums[4] = {0};
    for (long r = 0; r < repeats; r++)
        for (size_t i = 0; i < each; i++)
#pragma GCC unroll 4
            for (int j = 0; j < 4; j++) {
                __builtin_prefetch((char *)&data[j * each + i] + 1024);
                sums[j] += data[j * each + i];
            }
    for (int j = 0; j < 4; j++)
        data[j] = sums[j];
    return (double)size * repeats;
}

double update_memory(vector *data, size_t size, long repeats) {
    for (long r = 0; r < repeats; r++) {
#pragma GCC unroll 8
        for (size_t i = 0; i < size / BYTES; i++)
            data[i] += 1.0f;
        __asm__ volatile("" ::: "memory");
    }
    return 2.0 * size * repeats;
}

double multiply_add(vector *data, size_t size, long repeats) {
    (void)size;
    vector sums[CHAINS], factor = data[0], term = data[1];
    for (int j = 0; j < CHAINS; j++)
        sums[j] = data[j];
    for (long r = 0; r < repeats; r++)
#pragma GCC unroll 24
        for (int j = 0; j < CHAINS; j++)
            sums[j] = sums[j] * factor + term;
    for (int j = 0; j < CHAINS; j++)
        data[j] = sums[j];
    return 2.0 * (BYTES / 4) * CHAINS * repeats;
}

typedef int words __attribute__((vector_size(BYTES)));

/* Adds four products of bytes to each word. */
static inline words dot(words sum, words a, words b) {
#if defined __AVX512VNNI__
    return (words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined __AVX512BW__
    return sum +
           (words)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)sum), (__m512i)b);
#elif defined __AVX2__
    return sum +
           (words)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)sum), (__m256i)b);
#elif defined __ARM_FEATURE_DOTPROD
    return (words)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
    return sum * a + b;
#endif
}

double multiply_bytes(words *data, size_t size, long repeats) {
    (void)size;
    words sums[CHAINS], a = data[0], b = data[1];
    for (int j = 0; j < CHAINS; j++)
        sums[j] = data[j];
    for (long r = 0; r < repeats; r++)
#pragma GCC unroll 24
        for (int j = 0; j < CHAINS; j++)
            sums[j] = dot(sums[j], a, b);
    for (int j = 0; j < CHAINS; j++)
        data[j] = sums[j];
    return 2.0 * BYTES * CHAINS * repeats;
}

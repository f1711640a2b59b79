/* Loops that run at one core's limits. They are built for the machine that runs the benchmarks. */
#include <stddef.h>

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

// What the two forms of the delta rule work on: a block of one head's tokens, as floats.
#pragma once

#include "grid.h"

constexpr int BLOCK = 16; // tokens
constexpr int MAX_KEY_DIM = 256;
// A constant, so that neighbouring rows need no registers; not a power of two, so that they fall in
// different cache sets.
constexpr int KEY_PITCH = MAX_KEY_DIM + 16;

// Rows of V are padded to a multiple of this.
constexpr int VALUE_GRAIN = min(REGISTERS / 4 * LANES, 64);

// One head's inputs and outputs. Rows are tokens.
struct Block {
    int tokens, key_dim, value_dim;
    int64_t value_pitch;
    bool outputs;
    float scale;
    float *k, *q; // padded with zeros to whole vectors; without outputs, q is k
    float *v, *o;
    const float *decay, *beta;
};

// Both are padded with zeros to whole vectors.
inline float dot(const float *a, const float *b, int length) {
    F32 even = {}, odd = {};
    int i = 0;
    for (; i + LANES < length; i += 2 * LANES) {
        even = mul_add(load(a + i), load(b + i), even);
        odd = mul_add(load(a + i + LANES), load(b + i + LANES), odd);
    }
    if (i < length)
        even = mul_add(load(a + i), load(b + i), even);
    return reduce_sum(even + odd);
}

// Divides rows of q or k by their length.
inline void normalize_rows(float *rows, int count, int key_dim) {
    float factors[BLOCK];
    for (int t = 0; t < count; ++t) {
        const float *row = rows + t * KEY_PITCH;
        factors[t] = 1.f / __builtin_sqrtf(dot(row, row, key_dim) + 1e-6f);
    }
    for (int t = 0; t < count; ++t)
        for (int i = 0; i < key_dim; i += LANES)
            store(rows + t * KEY_PITCH + i, load(rows + t * KEY_PITCH + i) * factors[t]);
}

// What the two forms of the delta rule work on: a block of tokens as floats, and a head's state.
#pragma once

#include "grid.h"

namespace {

constexpr int BLOCK = 16; // tokens
constexpr int MAX_KEY_DIM = 256;
// A constant, so that neighbouring rows need no registers; not a power of two, so that they fall in
// different cache sets.
constexpr int KEY_PITCH = MAX_KEY_DIM + 16;

// Columns of the state never mix, so it is worked on in strips of V that stay in the nearest cache.
// Two sums for each vector of a strip take half the registers.
constexpr int STRIP_VECTORS = REGISTERS / 4;
constexpr int STRIP = STRIP_VECTORS * LANES;

// One head's inputs and outputs. Rows are tokens.
struct Block {
    int tokens, key_dim, value_dim;
    int64_t value_pitch;
    bool outputs;
    float scale;
    float *k, *q; // padded with zeros to whole vectors; without outputs, q is k
    float *v, *o; // padded to whole strips
    const float *decay, *beta;
};

// A [K, V] state in strips. A strip's lines run along V, or along K if `keys_inner`.
struct State {
    float *data;
    int64_t line, strip_step;

    float *strip(int column) const { return data + column / STRIP * strip_step; }
};

// Whether lines must run along K. An axis of length 1 has stride 0, and will do as the inner one.
inline bool has_keys_inner(const Operand &state, int value_dim) {
    return state.stride[3] != 1 && value_dim != 1;
}

// A head of the caller's array, whose rows are K.
inline State state_of(const Grid &head, bool keys_inner) {
    float *data = reinterpret_cast<float *>(head.data);
    return keys_inner ? State{data, head.column, STRIP * head.column}
                      : State{data, head.row, STRIP};
}

// A working copy, each of whose strips is contiguous.
struct PackedState {
    State state;
    int key_dim, value_dim;
    bool keys_inner;

    static int64_t floats(int key_dim, int value_dim) {
        return round_up(key_dim, LANES) * round_up(value_dim, STRIP);
    }

    static PackedState at(float *data, int key_dim, int value_dim, bool keys_inner) {
        const int64_t keys = round_up(key_dim, LANES);
        return {{data, keys_inner ? keys : STRIP, keys * STRIP}, key_dim, value_dim, keys_inner};
    }

    void clear() const {
        __builtin_memset(state.data, 0, floats(key_dim, value_dim) * sizeof(float));
    }

    void read(const Grid &head) const {
        if (keys_inner)
            return load_rows(head.transposed(), value_dim, key_dim, state.data, state.line);
        for (int c = 0; c < value_dim; c += STRIP)
            load_rows(head.at(0, c), key_dim, min(STRIP, value_dim - c), state.strip(c), STRIP);
    }

    void write(const Grid &head) const {
        if (keys_inner)
            return store_rows(head.transposed(), value_dim, key_dim, state.data, state.line);
        for (int c = 0; c < value_dim; c += STRIP)
            store_rows(head.at(0, c), key_dim, min(STRIP, value_dim - c), state.strip(c), STRIP);
    }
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

} // namespace

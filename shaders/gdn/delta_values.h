// How delta_scan moves 16 columns of v, o and the state between device memory and tiles.
#pragma once

#include "delta_chunks.h"

// Two adjacent elements, of which `count` exist. They stay as they were loaded, so that nothing
// waits for a load before it must. Paired says that `at` is aligned to both, and `count` is even.
template <typename T, bool Paired, int Size = sizeof(T)>
struct Pair {
    T first, second;

    void load(const device T *at, int count) thread {
        first = count > 0 ? at[0] : T(0);
        second = count > 1 ? at[1] : T(0);
    }
    float2 get() const thread { return float2(to_float(first), to_float(second)); }
    static void save(device T *at, int count, float low, float high) {
        if (count > 0)
            store(at, low);
        if (count > 1)
            store(at + 1, high);
    }
};

template <typename T>
struct Pair<T, true, 2> {
    uint bits;

    void load(const device T *at, int count) thread {
        bits = count > 0 ? *(const device uint *)at : 0u;
    }
    float2 get() const thread {
        return float2(to_float(as_type<T>(ushort(bits))), to_float(as_type<T>(ushort(bits >> 16))));
    }
    static void save(device T *at, int count, float low, float high) {
        const uint rounded = rounded_pair(T(0), low, high);
        if (count > 0)
            *(device uint *)at = rounded;
    }
};

template <typename T>
struct Pair<T, true, 4> {
    float2 both;

    void load(const device T *at, int count) thread {
        both = count > 0 ? *(const device float2 *)at : float2(0.0f);
    }
    float2 get() const thread { return both; }
    static void save(device T *at, int count, float low, float high) {
        if (count > 0)
            *(device float2 *)at = float2(low, high);
    }
};

// The distance across some of a chunk's tokens. `near` promises that it fits in 32 bits.
inline long span_of(int tokens, long stride, bool near) {
    return near ? long(uint(tokens) * uint(stride)) : tokens * stride;
}

// A SIMD group's columns of v, o and the state, which are the rows of its tiles. A lane holds rows
// r and r + 8, so these stand for adjacent columns: it has eight pairs of a chunk's two tiles.
struct Columns {
    int across[2]; // the tile columns of its first two elements: tokens, or in the state, keys
    int value[2];  // the first of the pair that goes with each
    int count;     // how many columns exist, from the SIMD group's first on

    int token_of(int pair) const thread { return across[pair & 1] + (pair >> 1) * 8; }
    int present(int pair, int tokens) const thread {
        return token_of(pair) < tokens ? count - value[pair & 1] : 0;
    }
    long place(int pair, long stride, bool near) const thread {
        if (near)
            return long(uint(token_of(pair)) * uint(stride) + uint(value[pair & 1]));
        return token_of(pair) * stride + value[pair & 1];
    }
};

template <typename Unit>
inline Columns columns_of(Unit tiles, int count) {
    const Columns columns = {
        {tiles.column(0), tiles.column(1)}, {2 * tiles.row(0), 2 * tiles.row(1)}, count};
    return columns;
}

// A pair's tile is pair / 4, and its second element is two further on.
inline int element_of(int pair) {
    return (pair & 1) + (pair & 2) * 2;
}

// A lane's share of a chunk of v. Paired also promises that 32 bits can index the chunk.
template <typename T, bool Paired>
struct ValueShare {
    Pair<T, Paired> pairs[8];

    // `whole` promises that all the chunk's tokens and all 16 columns exist.
    void fetch(const device T *v, long stride, Columns columns, int tokens, bool whole) thread {
        UNROLL for (int i = 0; i < 8; ++i) {
            pairs[i].load(v + columns.place(i, stride, Paired),
                          whole ? 2 : columns.present(i, tokens));
        }
    }
    void unpack(thread Tile *tiles) const thread {
        UNROLL for (int i = 0; i < 8; ++i) {
            const float2 both = pairs[i].get();
            tiles[i / 4].e[element_of(i)] = both.x;
            tiles[i / 4].e[element_of(i) + 2] = both.y;
        }
    }
};

template <typename T, bool Paired>
inline void store_outputs(device T *o, long stride, const thread Tile *tiles, Columns columns,
                          int tokens) {
    UNROLL for (int i = 0; i < 8; ++i) {
        Pair<T, Paired>::save(o + columns.place(i, stride, Paired), columns.present(i, tokens),
                              tiles[i / 4].e[element_of(i)], tiles[i / 4].e[element_of(i) + 2]);
    }
}

// A lane's two positions in a state, which advance through one tile in `Parts`. Were each address
// found afresh, compilers would hoist them all out of the loop over chunks, and run out of
// registers.
struct StateWalk {
    long place[2];
    int keys[2], values[2]; // how many exist, from the position on

    bool exists(int i) const thread { return keys[i & 1] > 0 && values[i & 1] > (i & 2) / 2; }
    long index(constant Operand &layout, int i) const thread {
        return place[i & 1] + (i & 2 ? layout.stride[3] : 0);
    }
    void advance(constant Operand &layout, int by) thread {
        UNROLL for (int j = 0; j < 2; ++j) {
            place[j] += by * layout.stride[2];
            keys[j] -= by;
        }
    }

    template <int Count, int Parts>
    void load(thread Tile *tiles, const device float *state, constant Operand &layout) thread {
        UNROLL for (int i = 0; i < 8 * Count; ++i) {
            tiles[i / 8].e[i % 8] = exists(i) ? state[index(layout, i)] : 0.0f;
            if (i % 4 == 3)
                advance(layout, i % 8 == 7 ? Parts * TILE - 8 : 8);
        }
    }
    template <int Count, int Parts>
    void save(device float *state, constant Operand &layout, const thread Tile *tiles) thread {
        UNROLL for (int i = 0; i < 8 * Count; ++i) {
            if (exists(i))
                state[index(layout, i)] = tiles[i / 8].e[i % 8];
            if (i % 4 == 3)
                advance(layout, i % 8 == 7 ? Parts * TILE - 8 : 8);
        }
    }
};

inline StateWalk state_walk(constant Operand &layout, int slot, int head, int first_value,
                            int first_key, Columns columns, int keys) {
    StateWalk walk;
    UNROLL for (int j = 0; j < 2; ++j) {
        walk.place[j] = slot * layout.stride[0] + head * layout.stride[1] +
                        (first_key + columns.across[j]) * layout.stride[2] +
                        (first_value + columns.value[j]) * layout.stride[3];
        walk.keys[j] = keys - first_key - columns.across[j];
        walk.values[j] = columns.count - columns.value[j];
    }
    return walk;
}

// How delta_scan moves 16 columns of v, o and the state between device memory and tiles.
#pragma once

#include "delta_chunks.h"

// Two adjacent elements, left as bits so that nothing waits for a load before it must.
template <typename T>
struct Pair {
    uint bits;

    void load(const device T *at) { bits = *(const device uint *)at; }
    void set(T low, T high) {
        bits = uint(as_type<ushort>(low)) | uint(as_type<ushort>(high)) << 16;
    }
    float get(int i) const { return to_float(as_type<T>(ushort(bits >> (16 * i)))); }
    static void write(device T *at, float low, float high) {
        *(device uint *)at = rounded_pair(T(0), low, high);
    }
};
template <>
struct Pair<float> {
    float2 both;

    void load(const device float *at) { both = *(const device float2 *)at; }
    void set(float low, float high) { both = float2(low, high); }
    float get(int i) const { return i ? both.y : both.x; }
    static void write(device float *at, float low, float high) {
        *(device float2 *)at = float2(low, high);
    }
};

// A SIMD group's columns of v, o and the state, which are the rows of its tiles. A lane holds rows
// r and r + 8, so these stand for adjacent columns: it has eight pairs of a chunk's two tiles.
struct Columns {
    int across[2]; // the tile columns of its first two elements: tokens, or in the state, keys
    int value[2];  // the first of the pair that goes with each
    int count;     // how many columns exist, from the SIMD group's first on
    bool whole;    // all 16 do, and can be accessed in pairs

    int token_of(int pair) const { return across[pair & 1] + (pair >> 1) * 8; }
    int value_of(int pair) const { return value[pair & 1]; }
};

template <typename Unit>
inline Columns columns_of(Unit tiles, int count, bool paired) {
    const Columns columns = {{tiles.column(0), tiles.column(1)},
                             {2 * tiles.row(0), 2 * tiles.row(1)},
                             count,
                             paired && count >= TILE};
    return columns;
}

// A pair's tile is pair / 4, and its second element is two further on.
inline int element_of(int pair) {
    return (pair & 1) + (pair & 2) * 2;
}

template <typename T>
inline void fetch_values(thread Pair<T> *pairs, const device T *v, long stride, Columns columns,
                         int tokens) {
    if (columns.whole && tokens == CHUNK) {
        UNROLL for (int i = 0; i < 8; ++i) {
            pairs[i].load(v + (columns.token_of(i) * int(stride) + columns.value_of(i)));
        }
        return;
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        const long index = columns.token_of(i) * stride + columns.value_of(i);
        const int left = columns.token_of(i) < tokens ? columns.count - columns.value_of(i) : 0;
        pairs[i].set(left > 0 ? v[index] : T(0), left > 1 ? v[index + 1] : T(0));
    }
}

template <typename T>
inline void unpack_values(thread Tile *tiles, const thread Pair<T> *pairs) {
    UNROLL for (int i = 0; i < 8; ++i) {
        tiles[i / 4].e[element_of(i)] = pairs[i].get(0);
        tiles[i / 4].e[element_of(i) + 2] = pairs[i].get(1);
    }
}

template <typename T>
inline void store_outputs(device T *o, long stride, const thread Tile *tiles, Columns columns,
                          int tokens) {
    if (columns.whole && tokens == CHUNK) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const int e = element_of(i);
            Pair<T>::write(o + (columns.token_of(i) * int(stride) + columns.value_of(i)),
                           tiles[i / 4].e[e], tiles[i / 4].e[e + 2]);
        }
        return;
    }
    UNROLL for (int i = 0; i < 16; ++i) {
        const int pair = i / 2, value = columns.value_of(pair) + (i & 1);
        if (columns.token_of(pair) < tokens && value < columns.count)
            store(o + columns.token_of(pair) * stride + value,
                  tiles[pair / 4].e[element_of(pair) + (i & 1) * 2]);
    }
}

// A lane's two positions in a state, which advance by eight keys at a time. Were each address found
// afresh, compilers would hoist them all out of the loop over chunks, and run out of registers.
struct StateWalk {
    long place[2];
    int keys[2], values[2]; // how many exist, from the position on

    bool exists(int i) const { return keys[i & 1] > 0 && values[i & 1] > (i & 2) / 2; }
    long index(constant Operand &layout, int i) const {
        return place[i & 1] + (i & 2 ? layout.stride[3] : 0);
    }
    void advance(constant Operand &layout) {
        UNROLL for (int j = 0; j < 2; ++j) {
            place[j] += 8 * layout.stride[2];
            keys[j] -= 8;
        }
    }

    template <int Count>
    void load(thread Tile *tiles, const device float *state, constant Operand &layout) {
        UNROLL for (int i = 0; i < 8 * Count; ++i) {
            tiles[i / 8].e[i % 8] = exists(i) ? state[index(layout, i)] : 0.0f;
            if (i % 4 == 3)
                advance(layout);
        }
    }
    template <int Count>
    void save(device float *state, constant Operand &layout, const thread Tile *tiles) {
        UNROLL for (int i = 0; i < 8 * Count; ++i) {
            if (exists(i))
                state[index(layout, i)] = tiles[i / 8].e[i % 8];
            if (i % 4 == 3)
                advance(layout);
        }
    }
};

inline StateWalk state_walk(constant Operand &layout, int slot, int head, int first_value,
                            Columns columns, int keys) {
    StateWalk walk;
    UNROLL for (int j = 0; j < 2; ++j) {
        walk.place[j] = slot * layout.stride[0] + head * layout.stride[1] +
                        columns.across[j] * layout.stride[2] +
                        (first_value + columns.value[j]) * layout.stride[3];
        walk.keys[j] = keys - columns.across[j];
        walk.values[j] = columns.count - columns.value[j];
    }
    return walk;
}

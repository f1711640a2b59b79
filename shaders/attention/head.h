// One head of q, k or v, spread over a SIMD group: its norm, its rotation, and its store.
//
// A lane holds four pairs of elements. They are the pairs that RoPE turns, so it needs no shuffles.
#pragma once

#include "common/tile.h"
#include "visible.h"

#define PAIRS (MAX_HEAD_DIM / 64)
#define LOG2_E 1.44269504f
#define LARGEST_HALF 65504.0f

struct Head {
    float2 pair[PAIRS];
};

// A Head as it was stored. A thread stalls at the first use of a load, so kernels fetch all that
// they need before they decode any of it.
struct HeadBits {
    uint2 pair[PAIRS];
};

// The elements of this lane's pair j. Past the `turned` pairs, partners are adjacent.
inline int2 pair_at(constant AttentionParams &p, int turned, int j, Place at) {
    const int pair = 32 * j + int(at.lane);
    const bool apart = pair < turned && !p.interleaved;
    return apart ? int2(pair, pair + turned) : int2(2 * pair, 2 * pair + 1);
}

template <typename Bits>
inline HeadBits fetch_pairs(constant AttentionParams &p, const device Bits *from, int count,
                            int turned, Place at) {
    HeadBits bits;
    UNROLL for (int j = 0; j < PAIRS; ++j) {
        const int2 i = pair_at(p, turned, j, at);
        bits.pair[j] =
            uint2(i.x < count ? uint(from[i.x]) : 0u, i.y < count ? uint(from[i.y]) : 0u);
    }
    return bits;
}

// The head from element `first` on. It is zero past `dim`, and if the array is absent.
inline HeadBits fetch_head(constant AttentionParams &p, const device uchar *base,
                           constant Operand &array, long first, int turned, Place at) {
    const int count = array.present ? p.dim : 0;
    if (array.dtype == FLOAT32)
        return fetch_pairs(p, (const device uint *)base + first, count, turned, at);
    return fetch_pairs(p, (const device ushort *)base + first, count, turned, at);
}

inline Head decoded(HeadBits bits, int dtype) {
    Head head;
    UNROLL for (int j = 0; j < PAIRS; ++j) head.pair[j] = as_type<float2>(bits.pair[j]);
    if (dtype != FLOAT32) {
        UNROLL for (int j = 0; j < PAIRS; ++j) {
            const uint2 x = bits.pair[j];
            head.pair[j] = dtype == FLOAT16 ? float2(as_type<half2>(x.x | (x.y << 16)))
                                            : float2(to_float(bf16(x.x)), to_float(bf16(x.y)));
        }
    }
    return head;
}

// This lane's part of a dot product.
inline float dot_part(Head a, Head b) {
    float sum = 0.0f;
    UNROLL for (int j = 0; j < PAIRS; ++j) {
        sum = fma(a.pair[j].y, b.pair[j].y, fma(a.pair[j].x, b.pair[j].x, sum));
    }
    return sum;
}

// The cosine and sine of position * frequency. Rounding that product would lose 0.008 radians at
// position 200,000, so whole turns are taken from the exact one, with 2 pi in two parts.
inline float2 rotation(float position, float frequency) {
    const float high = position * frequency, low = fma(position, frequency, -high);
    const float turns = rint(high * 0.159154943f);
    const float angle = fma(turns, 1.74845553e-7f, fma(turns, -6.28318548f, high) + low);
    return float2(cospi(angle * 0.318309886f), sinpi(angle * 0.318309886f));
}

// What a lane needs to norm and turn the heads of q, or those of k.
struct Rope {
    HeadBits gains;
    float frequency[PAIRS];
};

inline Rope fetch_rope(constant AttentionParams &p, const device float *frequencies,
                       const device uchar *gains, constant Operand &norm, Place at) {
    Rope rope;
    rope.gains = fetch_head(p, gains, norm, 0, p.turned, at);
    UNROLL for (int j = 0; j < PAIRS; ++j) {
        const int pair = 32 * j + int(at.lane);
        rope.frequency[j] = pair < p.turned ? frequencies[pair] : 0.0f;
    }
    return rope;
}

inline Head roped(constant AttentionParams &p, Head x, Rope rope, constant Operand &norm,
                  int position, Place at) {
    if (norm.present) {
        const float factor = rsqrt(simd_sum(dot_part(x, x)) / float(p.dim) + p.eps);
        const Head gains = decoded(rope.gains, norm.dtype);
        UNROLL for (int j = 0; j < PAIRS; ++j) {
            const int2 i = pair_at(p, p.turned, j, at);
            // With eps = 0 the factor may be infinite, which must not spoil the zeros past `dim`.
            const float2 factors = float2(i.x < p.dim ? factor : 0.0f, i.y < p.dim ? factor : 0.0f);
            x.pair[j] = x.pair[j] * factors * gains.pair[j];
        }
    }
    UNROLL for (int j = 0; j < PAIRS; ++j) {
        if (32 * j + int(at.lane) < p.turned) {
            const float2 by = rotation(float(position), rope.frequency[j]) * p.rope_scale;
            const float2 old = x.pair[j];
            x.pair[j] = float2(fma(old.x, by.x, -old.y * by.y), fma(old.y, by.x, old.x * by.y));
        }
    }
    return x;
}

// float16 saturates, since one infinite key or value would spoil the rest of its sequence.
inline float saturated(float x) {
    return fabs(x) > LARGEST_HALF ? copysign(LARGEST_HALF, x) : x;
}

// The bits of two elements of a 16-bit cache.
inline uint narrowed(float2 x, int dtype) {
    return dtype == FLOAT16 ? rounded_pair(half(0.0f), saturated(x.x), saturated(x.y))
                            : rounded_pair(bf16(0), x.x, x.y);
}

// A head as a cache holds it.
inline HeadBits encoded(Head x, int dtype) {
    HeadBits bits;
    UNROLL for (int j = 0; j < PAIRS; ++j) bits.pair[j] = as_type<uint2>(x.pair[j]);
    if (dtype != FLOAT32) {
        UNROLL for (int j = 0; j < PAIRS; ++j) {
            const uint both = narrowed(x.pair[j], dtype);
            bits.pair[j] = uint2(both & 0xffffu, both >> 16);
        }
    }
    return bits;
}

// One token's key, in RoPE's pairs, and its value, in adjacent pairs.
struct Entry {
    Cell cell;
    HeadBits key, value;
};

// What the caches are to hold for the chunk's token i.
inline Entry entry_at(constant AttentionParams &p, const device uchar *k, const device uchar *v,
                      const device int *page_table, Rope rope, Chunk chunk, int i, int kv_head,
                      Place at) {
    const int row = chunk.tokens.row, token = chunk.tokens.start + i;
    const HeadBits key = fetch_head(p, k, p.k, head_at(p.k, row, token, kv_head), p.turned, at);
    const HeadBits value = fetch_head(p, v, p.v, head_at(p.v, row, token, kv_head), 0, at);
    Entry entry;
    entry.cell = cell_at(p, page_table, chunk, chunk.start + i, p.capacity);
    entry.key = encoded(roped(p, decoded(key, p.k.dtype), rope, p.k_norm, chunk.start + i, at),
                        p.key_cache.dtype);
    entry.value = encoded(decoded(value, p.v.dtype), p.value_cache.dtype);
    return entry;
}

template <typename Bits>
inline void store_pairs(constant AttentionParams &p, device Bits *to, long step, HeadBits bits,
                        int turned, Place at) {
    UNROLL for (int j = 0; j < PAIRS; ++j) {
        const int2 i = pair_at(p, turned, j, at);
        if (i.x < p.dim)
            to[i.x * step] = Bits(bits.pair[j].x);
        if (i.y < p.dim)
            to[i.y * step] = Bits(bits.pair[j].y);
    }
}

inline void store_head(constant AttentionParams &p, device uchar *base, constant Operand &cache,
                       Cell cell, int kv_head, HeadBits bits, int turned, Place at) {
    const long first = head_at(cache, cell.page, cell.row, kv_head);
    if (cell.page >= 0 && cache.dtype == FLOAT32)
        store_pairs(p, (device uint *)base + first, cache.stride[3], bits, turned, at);
    else if (cell.page >= 0)
        store_pairs(p, (device ushort *)base + first, cache.stride[3], bits, turned, at);
}

inline void store_entry(constant AttentionParams &p, device uchar *key_cache,
                        device uchar *value_cache, Entry entry, int kv_head, Place at) {
    store_head(p, key_cache, p.key_cache, entry.cell, kv_head, entry.key, p.turned, at);
    store_head(p, value_cache, p.value_cache, entry.cell, kv_head, entry.value, 0, at);
}

// One head of q, k or v, spread over a SIMD group: its norm, its rotation, and its store.
//
// A decode step's time is that of its longest chain of instructions, so the usual layouts move four
// elements at a time, and rolled loops serve the rest.
#pragma once

#include "common/tile.h"
#include "visible.h"

#define HALF_HEAD (MAX_HEAD_DIM / 2)
#define LARGEST_HALF 65504.0f

// A lane's share: the elements of pairs 4 * lane to 4 * lane + 3, which RoPE turns without
// shuffles.
struct Head {
    float4 low, high;
};

// The elements of a pair. The first `apart` pairs are that far apart, and the others share out what
// is left of MAX_HEAD_DIM.
inline int2 elements_of(int pair, int apart) {
    return pair < apart ? int2(pair, pair + apart) : int2(pair + apart, pair + HALF_HEAD);
}

// Element n of a lane's eight.
inline int element_of(int n, int apart, Place at) {
    const int2 both = elements_of(4 * int(at.lane) + n % 4, apart);
    return n < 4 ? both.x : both.y;
}

// Moves a lane's elements down by one, so that a rolled loop can visit them all.
inline Head shifted(Head x, float last) {
    const Head moved = {float4(x.low.y, x.low.z, x.low.w, x.high.x),
                        float4(x.high.y, x.high.z, x.high.w, last)};
    return moved;
}

template <typename T>
inline Head load_quads(const device T *from, int2 first, int count) {
    const Head x = {first.x < count ? load4(from + first.x) : float4(0.0f),
                    first.y < count ? load4(from + first.y) : float4(0.0f)};
    return x;
}

// The head from element `first` on, with zeros past its end.
inline Head load_head(constant AttentionParams &p, const device uchar *base,
                      constant Operand &array, long first, int apart, Place at) {
    const int2 quads = elements_of(4 * int(at.lane), apart);
    if (array.aligned && p.whole_quads) {
        if (array.dtype == FLOAT32)
            return load_quads((const device float *)base + first, quads, p.dim);
        if (array.dtype == FLOAT16)
            return load_quads((const device half *)base + first, quads, p.dim);
        return load_quads((const device bf16 *)base + first, quads, p.dim);
    }
    Head x = {float4(0.0f), float4(0.0f)};
    ROLLED for (int n = 0; n < 8 && array.present; ++n) {
        const int element = element_of(n, apart, at);
        x = shifted(x, element < p.dim ? load_any(base, array.dtype, first + element) : 0.0f);
    }
    return x;
}

template <typename T>
inline void store_quads(device T *to, int2 first, int count, Head x) {
    if (first.x < count)
        store4(to + first.x, x.low);
    if (first.y < count)
        store4(to + first.y, x.high);
}

inline void store_head(constant AttentionParams &p, device uchar *base, constant Operand &cache,
                       long first, int apart, Head x, Place at) {
    const int2 quads = elements_of(4 * int(at.lane), apart);
    if (!cache.aligned || !p.whole_quads) {
        ROLLED for (int n = 0; n < 8; ++n, x = shifted(x, 0.0f)) {
            const int element = element_of(n, apart, at);
            if (element < p.dim)
                store_any(base, cache.dtype, first + element * cache.stride[3], x.low.x);
        }
    } else if (cache.dtype == FLOAT32) {
        store_quads((device float *)base + first, quads, p.dim, x);
    } else if (cache.dtype == FLOAT16) {
        store_quads((device half *)base + first, quads, p.dim, x);
    } else {
        store_quads((device bf16 *)base + first, quads, p.dim, x);
    }
}

// float16 saturates, since one infinite key or value would spoil the rest of its sequence.
inline float4 rounded(float4 x, int dtype) {
    UNROLL for (int i = 0; i < 4 && dtype == FLOAT16; ++i) {
        x[i] = float(half(fabs(x[i]) > LARGEST_HALF ? copysign(LARGEST_HALF, x[i]) : x[i]));
    }
    UNROLL for (int i = 0; i < 4 && dtype == BFLOAT16; ++i) {
        x[i] = as_type<float>(rounded_pair(bf16(0), 0.0f, x[i]));
    }
    return x;
}

// A head as a cache holds it.
inline Head rounded(Head x, int dtype) {
    const Head kept = {rounded(x.low, dtype), rounded(x.high, dtype)};
    return kept;
}

inline float head_dot(Head a, Head b) {
    const float4 parts = fma(a.low, b.low, a.high * b.high);
    return simd_sum((parts.x + parts.y) + (parts.z + parts.w));
}

// The pairs that a lane turns. Interleaved ones lie within the quads of a head with none apart.
inline int4 turned_pairs(constant AttentionParams &p, Place at) {
    const int lane = int(at.lane);
    return p.interleaved ? 2 * lane + int4(0, 1, HALF_HEAD / 2, HALF_HEAD / 2 + 1)
                         : 4 * lane + int4(0, 1, 2, 3);
}

inline float4 load_frequencies(constant AttentionParams &p, const device float *frequencies,
                               Place at) {
    const int4 pairs = turned_pairs(p, at);
    float4 own;
    UNROLL for (int i = 0; i < 4; ++i) own[i] = pairs[i] < p.turned ? frequencies[pairs[i]] : 0.0f;
    return own;
}

struct Rotation {
    float4 cosine, sine;
};

// Rounding position * frequency would lose 0.008 radians at position 200,000, and Metal's sin and
// cos promise little out there. So whole turns are taken from the exact product, with 2 pi in two
// parts, and half of what is left goes through Taylor's series.
inline Rotation rotation_at(constant AttentionParams &p, float4 frequencies, int position) {
    const float4 steps = float4(0.5f * float(position));
    const float4 high = steps * frequencies, low = fma(steps, frequencies, -high);
    const float4 turns = rint(high * 0.318309886f);
    const float4 rough = fma(turns, float4(-3.14159274f), high) + low;
    const float4 x = clamp(fma(turns, float4(8.74227766e-8f), rough), float4(-3.0f), float4(3.0f));
    float4 s = float4(-1.0f / 39916800.0f), c = float4(1.0f / 479001600.0f);
    float term = 1.0f / 3628800.0f;
    UNROLL for (int power = 10; power > 0; power -= 2) {
        const float sign = power % 4 == 0 ? 1.0f : -1.0f;
        c = fma(c, x * x, float4(sign * term));
        s = fma(s, x * x, float4(-sign * term * float(power)));
        term *= float(power * (power - 1));
    }
    c = fma(c, x * x, float4(1.0f));
    s *= x;
    const Rotation by = {(c - s) * (c + s) * p.rope_scale, s * c * (2.0f * p.rope_scale)};
    return by;
}

inline Head turned(constant AttentionParams &p, Head x, Rotation by, Place at) {
    const int4 pairs = turned_pairs(p, at);
    float4 a = p.interleaved ? float4(x.low.x, x.low.z, x.high.x, x.high.z) : x.low;
    float4 b = p.interleaved ? float4(x.low.y, x.low.w, x.high.y, x.high.w) : x.high;
    UNROLL for (int i = 0; i < 4; ++i) {
        const float first = a[i], second = b[i];
        if (pairs[i] < p.turned) {
            a[i] = fma(first, by.cosine[i], -second * by.sine[i]);
            b[i] = fma(second, by.cosine[i], first * by.sine[i]);
        }
    }
    x.low = p.interleaved ? float4(a.x, b.x, a.y, b.y) : a;
    x.high = p.interleaved ? float4(a.z, b.z, a.w, b.w) : b;
    return x;
}

// The norm, if there is one, and then the rotation. The result is multiplied by `scale`.
inline Head roped(constant AttentionParams &p, Head x, constant Operand &norm, Head gains,
                  Rotation by, float scale, Place at) {
    if (norm.present) {
        scale *= rsqrt(fma(head_dot(x, x), p.inverse_dim, p.eps));
        x.low *= gains.low;
        x.high *= gains.high;
    }
    x.low *= scale;
    x.high *= scale;
    return turned(p, x, by, at);
}

// One token's key and value as the caches are to hold them. The value has no pairs apart.
struct Entry {
    Cell cell;
    Head key, value;
};

// That of the chunk's token i.
inline Entry entry_at(constant AttentionParams &p, const device uchar *k, const device uchar *v,
                      const device uchar *k_norm, const device int *page_table, float4 frequencies,
                      Chunk chunk, int i, int kv_head, Place at) {
    const int row = chunk.tokens.row, token = chunk.tokens.start + i;
    const Head gains = load_head(p, k_norm, p.k_norm, 0, p.apart, at);
    const Head key = load_head(p, k, p.k, head_at(p.k, row, token, kv_head), p.apart, at);
    const Head value = load_head(p, v, p.v, head_at(p.v, row, token, kv_head), 0, at);
    const Cell cell = cell_at(p, page_table, chunk, chunk.start + i, p.capacity);
    const Rotation by = rotation_at(p, frequencies, chunk.start + i);
    const Entry entry = {cell,
                         rounded(roped(p, key, p.k_norm, gains, by, 1.0f, at), p.key_cache.dtype),
                         rounded(value, p.value_cache.dtype)};
    return entry;
}

inline void store_entry(constant AttentionParams &p, device uchar *key_cache,
                        device uchar *value_cache, Entry entry, int kv_head, Place at) {
    const int page = entry.cell.page, row = entry.cell.row;
    if (page < 0)
        return;
    store_head(p, key_cache, p.key_cache, head_at(p.key_cache, page, row, kv_head), p.apart,
               entry.key, at);
    store_head(p, value_cache, p.value_cache, head_at(p.value_cache, page, row, kv_head), 0,
               entry.value, at);
}

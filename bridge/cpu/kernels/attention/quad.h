// Adds a block of keys to the running softmax of a quad: four query heads of one token. Keys are
// read where they lie, with their elements across the lanes.
#pragma once

#include "heads.h"

constexpr int QUAD = 4;
constexpr int QUADS = LANES / QUAD; // in a vector, whose lane i belongs to head i % QUAD
constexpr int STATS = 2 * LANES;    // a quad's partial result: tops, totals, and then its sums

template <typename Combine>
MRT_INLINE F32 across_quads(F32 x, Combine combine) {
#if defined(MRT_ISA_AVX512)
    x = combine(x, permute(x, x, lane_index() ^ 8));
    return combine(x, permute(x, x, lane_index() ^ 4));
#elif defined(MRT_ISA_AVX2)
    return combine(x, shuffle<4, 5, 6, 7, 0, 1, 2, 3>(x, x));
#else
    return (void)combine, x;
#endif
}

// Lane QUAD * key + head is the sum of products[key][head], for QUADS keys.
MRT_INLINE F32 summed(F32 (*products)[QUAD]) {
    F32 x[QUADS];
    MRT_UNROLL
    for (int key = 0; key < QUADS; ++key) {
        transpose_quads(products[key]);
        x[key] = (products[key][0] + products[key][1]) + (products[key][2] + products[key][3]);
    }
#if defined(MRT_ISA_AVX512)
    transpose_blocks(x[0], x[1], x[2], x[3]);
    return (x[0] + x[1]) + (x[2] + x[3]);
#elif defined(MRT_ISA_AVX2)
    return shuffle<0, 1, 2, 3, 8, 9, 10, 11>(x[0], x[1]) +
           shuffle<4, 5, 6, 7, 12, 13, 14, 15>(x[0], x[1]);
#else
    return x[0];
#endif
}

// Writes the scores as [count, QUAD], then -inf to a whole vector, and fetches the heads `ahead`.
// In the first cache, heads that are a power of 2 apart would evict one another.
template <typename T, int Members>
MRT_NOINLINE void score_keys(const float *queries, int64_t pitch, const uintptr_t *keys, int count,
                             const uintptr_t *ahead, float *scores) {
    for (int n = 0; n < count; n += ABREAST) {
        F32 products[ABREAST][QUAD] = {};
        const T *rows[ABREAST];
        MRT_UNROLL
        for (int key = 0; key < ABREAST; ++key) {
            rows[key] = reinterpret_cast<const T *>(keys[n + key]);
            for (int64_t d = 0; ahead && d < pitch; d += 64 / sizeof(T))
                prefetch_far(ahead[n + key] + d * sizeof(T));
        }
        int64_t d = 0;
        do {
            F32 own[Members];
            MRT_UNROLL
            for (int head = 0; head < Members; ++head)
                own[head] = in_register(load(queries + head * pitch + d));
            MRT_UNROLL
            for (int key = 0; key < ABREAST; ++key) {
                const F32 x = in_register(load(rows[key] + d));
                MRT_UNROLL
                for (int head = 0; head < Members; ++head)
                    products[key][head] = mul_add(own[head], x, products[key][head]);
            }
        } while ((d += LANES) < pitch);
        MRT_UNROLL
        for (int key = 0; key < ABREAST; key += QUADS)
            store(scores + QUAD * (n + key), summed(products + key));
    }
    store(scores + QUAD * count, splat(-INF));
}

// sums = kept * sums + weights . values, and fetches the heads `ahead`.
template <typename T, int Members>
MRT_NOINLINE void add_values(const float *weights, const float *kept, int64_t pitch,
                             const uintptr_t *values, int count, const uintptr_t *ahead,
                             float *sums) {
    constexpr int WIDTH = ABREAST * LANES, LINE = 64 / sizeof(T);
    for (int64_t d = 0; d < pitch; d += WIDTH) {
        F32 added[Members][ABREAST] = {};
        const bool fetching = ahead && d % LINE == 0;
        int n = 0;
        do {
            F32 x[ABREAST];
            MRT_UNROLL
            for (int v = 0; v < ABREAST; ++v) {
                x[v] = in_register(load(reinterpret_cast<const T *>(values[n]) + d + v * LANES));
                if (v * LANES % LINE == 0 && fetching)
                    prefetch_far(ahead[n] + (d + v * LANES) * sizeof(T));
            }
            MRT_UNROLL
            for (int i = 0; i < Members * ABREAST; ++i)
                added[i / ABREAST][i % ABREAST] =
                    mul_add(x[i % ABREAST], weights[QUAD * n + i / ABREAST],
                            added[i / ABREAST][i % ABREAST]);
        } while (++n < count);
        MRT_UNROLL
        for (int i = 0; i < Members * ABREAST; ++i) {
            float *const at = sums + i / ABREAST * pitch + d + i % ABREAST * LANES;
            store(at, mul_add(load(at), kept[i / ABREAST], added[i / ABREAST][i % ABREAST]));
        }
    }
}

// Adds `count` > 0 keys from `first` on to the partial result of a quad with up to `Members`.
template <typename T, int Members>
void add_keys(const float *queries, int64_t pitch, const Heads &heads, int first, int count,
              const Heads *ahead, float *partial) {
    alignas(F32) float weights[BLOCK * QUAD + LANES], kept[LANES];
    score_keys<T, Members>(queries, pitch, heads.keys + first, count, ahead ? ahead->keys : nullptr,
                           weights);
    F32 top = load(partial), total = {};
    for (int i = 0; i < QUAD * count; i += LANES)
        top = max(load(weights + i), top);
    top = across_quads(top, [](F32 a, F32 b) { return max(a, b); });
    for (int i = 0; i < QUAD * count; i += LANES) {
        const F32 weight = exp(load(weights + i) - top);
        store(weights + i, weight);
        total += weight;
    }
    store(kept, exp(load(partial) - top));
    store(partial, top);
    store(partial + LANES, mul_add(load(partial + LANES), load(kept), total));
    add_values<T, Members>(weights, kept, pitch, heads.values + first, count,
                           ahead ? ahead->values : nullptr, partial + STATS);
}

MRT_INLINE auto keys_adder(int dtype, int64_t members) {
    return with_dtype(dtype, [&](auto type) {
        typedef decltype(type) T;
        return members >= QUAD ? &add_keys<T, QUAD>
               : members == 3  ? &add_keys<T, 3>
                               : &add_keys<T, 2>;
    });
}

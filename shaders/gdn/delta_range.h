// Keeps the chunked delta rule's factors within float16's range, which the state, the deltas and
// the mixes can all leave. Each has a divisor: a power of two, which changes no other bit.
#pragma once

#include "common/tile.h"

// Whether matrix operands of this type have divisors. Those of the others are 1.
inline bool has_divisors(half) {
    return true;
}
inline bool has_divisors(bf16) {
    return false;
}
inline bool has_divisors(float) {
    return false;
}

// What brings `size` under 2. Any divisor can be inverted, also that of 0 or NaN.
inline float divisor_of(float size) {
    return as_type<float>(min(max(as_type<uint>(size) & 0x7f800000u, 16u << 23), 240u << 23));
}

inline float inverse_of(float divisor) {
    return as_type<float>(0x7f000000u - as_type<uint>(divisor));
}

// Infinities are left out of a maximum, as they must not cost the earlier tokens their bits.
inline float finite_size(float x) {
    return isfinite(x) ? abs(x) : 0.0f;
}

inline float largest_of_lanes(float x) {
    return simd_max(finite_size(x));
}

inline Tile ones_tile() {
    Tile tile;
    UNROLL for (int i = 0; i < 8; ++i) tile.e[i] = 1.0f;
    return tile;
}
inline Tile times(Tile x, Tile y) {
    UNROLL for (int i = 0; i < 8; ++i) x.e[i] *= y.e[i];
    return x;
}
inline Tile times(Tile x, float y) {
    UNROLL for (int i = 0; i < 8; ++i) x.e[i] *= y;
    return x;
}

inline Tile divided(Tile x, Tile divisors) {
    UNROLL for (int i = 0; i < 8; ++i) x.e[i] *= inverse_of(divisors.e[i]);
    return x;
}

// For each row of some tiles, what brings the sum of its magnitudes under 2^13. It then still
// fits after two more factors that are under 2.
template <typename Factor, int Count, bool Matrix>
inline Tile row_divisors(Tiles<Factor, Matrix> tiles, const thread Tile *x) {
    if (!has_divisors(Factor(0)))
        return ones_tile();
    Tile divisors;
    UNROLL for (int n = 0; n < 8 * Count; ++n) {
        const float size = abs(x[n / 8].e[n % 8]);
        divisors.e[n % 8] = n < 8 ? size : divisors.e[n % 8] + size;
    }
    divisors = tiles.row_sums(divisors);
    UNROLL for (int i = 0; i < 8; ++i) divisors.e[i] = divisor_of(divisors.e[i] * (1.0f / 4096.0f));
    return divisors;
}

// Divided products are added to `before` in two steps: they are summed from first_term on, and
// total_of takes that sum. Without divisors they go straight onto it.
template <typename Factor>
inline Tile first_term(Tile before) {
    return has_divisors(Factor(0)) ? zero_tile() : before;
}
template <typename Factor>
inline Tile total_of(Tile before, Tile sum, Tile divisor) {
    UNROLL for (int i = 0; i < 8 && has_divisors(Factor(0)); ++i) {
        sum.e[i] = fma(sum.e[i], divisor.e[i], before.e[i]);
    }
    return sum;
}

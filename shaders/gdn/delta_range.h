// Keeps the chunked delta rule's factors within float16's range, which the state, the deltas and
// the mixes can all leave. Each is divided by a power of two, its unit, which changes no other bit.
#pragma once

#include "common/tile.h"

// Whether matrix operands of this type have units. Those of the others are 1.
inline bool has_units(half) {
    return true;
}
inline bool has_units(bf16) {
    return false;
}
inline bool has_units(float) {
    return false;
}

// The unit in which `size` is under 2. Any unit can be inverted, also that of 0 or NaN.
inline float unit_of(float size) {
    return as_type<float>(min(max(as_type<uint>(size) & 0x7f800000u, 16u << 23), 240u << 23));
}

inline float inverse_of_unit(float unit) {
    return as_type<float>(0x7f000000u - as_type<uint>(unit));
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

inline Tile in_units(Tile x, Tile units) {
    UNROLL for (int i = 0; i < 8; ++i) x.e[i] *= inverse_of_unit(units.e[i]);
    return x;
}

// For each row of some tiles, the unit in which its magnitudes add up to under 2^13. It then still
// fits after two more factors that are under 2.
template <typename Factor, int Count, bool Matrix>
inline Tile row_units(Tiles<Factor, Matrix> tiles, const thread Tile *x) {
    if (!has_units(Factor(0)))
        return ones_tile();
    Tile units;
    UNROLL for (int n = 0; n < 8 * Count; ++n) {
        const float size = abs(x[n / 8].e[n % 8]);
        units.e[n % 8] = n < 8 ? size : units.e[n % 8] + size;
    }
    units = tiles.row_sums(units);
    UNROLL for (int i = 0; i < 8; ++i) units.e[i] = unit_of(units.e[i] * (1.0f / 4096.0f));
    return units;
}

// Products in some unit are added to `before` in two steps: they are summed from first_term on, and
// total_of takes that sum. Without units they go straight onto it.
template <typename Factor>
inline Tile first_term(Tile before) {
    return has_units(Factor(0)) ? zero_tile() : before;
}
template <typename Factor>
inline Tile total_of(Tile before, Tile sum, Tile unit) {
    UNROLL for (int i = 0; i < 8 && has_units(Factor(0)); ++i) {
        sum.e[i] = fma(sum.e[i], unit.e[i], before.e[i]);
    }
    return sum;
}

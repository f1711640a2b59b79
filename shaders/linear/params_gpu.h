// The parameters of the GPU's kernels.
#pragma once

#include "params.h"

// A SIMD group goes along K in steps of 8 blocks. The matrix units take rows of x in bands of 8.
enum Stepping { STEP = 256, BAND = 8, MOST_SORTED_EXPERTS = 4096 };

// How gemm's results reach y: by way of threadgroup memory, or as in direct.h. DIRECT_GATED has
// `gated` 0, since a unit is then one tile of the gate and of `up`, in the same SIMD group.
enum Finishing { THROUGH_MEMORY, DIRECT, DIRECT_GATED };

// An Operand that is read eight elements at a time must be `aligned`, and readable up to a multiple
// of eight. These are x, norm, vector and the hidden rows.

// The grid is [groups of rows, groups of units]. A unit is one or two tiles, whose steps along K
// are split among several SIMD groups (split-K). If gated, as many again take `up`'s.
struct ProductParams {
    int32_t rows, width;   // M and K
    int32_t units, splits; // K is split this many ways
    int32_t gated;         // parts[0] is the gate, and parts[1] is in `up`
    int32_t part_count;    // 1 if gated
    int32_t experts;       // if any, `ids` names that of each group of rows, or none of them
    int32_t repeats;       // this many groups of rows in turn read the same rows of x
    int32_t y_bands;       // if any, y is the next product's `bands`, so many to a threadgroup
    float eps;
    Operand x, norm;           // [M, K] and [K]; with matrix units, `bands` stands for both
    Operand bias, residual, y; // [experts, N], [M, N] and [M, N]
    Gating gating;
    WeightPart parts[8]; // MAX_PARTS; here `first_tile` counts units
};

struct BandParams {
    Operand x, norm;
    int32_t rows, width;
    int32_t bands;   // that a threadgroup of the product takes
    int32_t indexed; // row i is zero if sources[i] is negative
    int32_t gathers; // and else it is row sources[i] of x
    float eps;
};

// A pair is a row of x and one of its k experts.
struct RouteParams {
    Operand x, norm, vector; // only with a shared expert
    Operand scales;          // [experts]
    int32_t width, experts, k, normalize;
    float eps;
};

struct SortParams {
    int32_t pairs, k, experts;
    int32_t group_rows, groups;
};

struct MixParams {
    Operand residual, y;           // [M, D]
    Operand hidden, shared_hidden; // [M, k, F] and [M, S], or for moe_mix, their products
    Operand bias;                  // [experts, D]
    WeightPart part, shared_part;
    int32_t width, shared_width, experts, k;
};

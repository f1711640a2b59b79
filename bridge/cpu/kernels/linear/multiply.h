// The one product, for any number of rows: two tiles times a chunk of inputs.
//
// A block of weights is decoded once, and stays in registers while every row passes it. Each row
// gets the same operations in the same order, so its bits depend on nothing but itself.
#pragma once

#include "inputs.h"

namespace {

constexpr int PAIR = 2 * TILE_ROWS;   // the results that one product gives for each row
constexpr int STRIP = REGISTERS / 16; // the vectors of weight rows that are in registers at once
constexpr int PREFETCH_BYTES = 2048;

// Tiles 2 * pair and the next, or the last one twice.
struct TilePair {
    const uint8_t *tiles[2];
    int64_t ahead; // from each byte to the one to prefetch with it

    TilePair(const uint8_t *data, const WeightPart &part, int64_t pair, int64_t expert = 0) {
        tiles[0] = tile_of(data, part, expert * part.tiles + 2 * pair);
        tiles[1] = tiles[0] + (2 * pair + 1 < part.tiles ? part.tile_bytes : 0);
        ahead = 2 * part.tile_bytes;
    }

    MRT_INLINE const uint8_t *tile(int column) const { return tiles[column / TILE_ROWS]; }

    MRT_INLINE void prefetch_lines(int64_t offset, int lines) const {
        MRT_UNROLL
        for (int line = 0; line < lines; ++line)
            for (const uint8_t *tile : tiles)
                prefetch(uintptr_t(tile) + offset + ahead + line * LINE_BYTES);
    }
};

constexpr int pairs_of(const WeightPart &part) {
    return (part.tiles + 1) / 2;
}

// A block of LANES rows: weight = scale * byte + minimum.
template <int CODES, int HALVES>
struct Decoded {
    U32 quads[QUADS];
    F32 scales[HALVES], minimums[HALVES];

    MRT_INLINE void read(const WeightLayout &layout, const uint8_t *tile, int block, int row) {
        load_quads<CODES>(tile + codes_offset(layout, block) + 4 * row, quads);
        load_factors(layout, tile + scale_offset(layout, block),
                     tile + sub_scale_offset(layout, block), row, scales);
        if (layout.affine)
            load_factors(layout, tile + minimum_offset(layout, block),
                         tile + sub_minimum_offset(layout, block), row, minimums);
        MRT_UNROLL
        for (int half = 0; half < HALVES; ++half) {
            if (!layout.affine)
                minimums[half] = scales[half] * -quad_zero<CODES>(layout);
            else if (quad_bias(CODES))
                minimums[half] += scales[half] * float(quad_bias(CODES));
        }
    }

    // In units of x's scale.
    MRT_INLINE F32 times(const Rounded &x) const {
        constexpr int N = QUADS / HALVES;
        F32 sum = minimums[0] * x.sums[HALVES - 1];
        if constexpr (HALVES == 2)
            sum = mul_add(minimums[1], x.sums[2], sum);
        MRT_UNROLL
        for (int half = 0; half < HALVES; ++half) {
            const I32 dot =
                dot_bytes<quad_bits(CODES), N>(quads + half * N, x.codes + 4 * half * N);
            sum = mul_add(to_float(dot), scales[half], sum);
        }
        return sum;
    }
};

template <int CODES, int HALVES>
MRT_NOINLINE void multiply_rounded(const WeightLayout layout, const TilePair pair, const Inputs in,
                                   float *sums) {
    const int mean_block_bytes = layout.group_bytes >> layout.group_shift;
    for (int block = 0; block < in.blocks; ++block) {
        pair.prefetch_lines(block * mean_block_bytes, code_bits(CODES) + 1);
        const Rounded *const x = in.rounded + int64_t(block) * in.rows;
        MRT_NO_UNROLL
        for (int first = 0; first < PAIR; first += STRIP * LANES) {
            Decoded<CODES, HALVES> w[STRIP];
            MRT_UNROLL
            for (int v = 0, column = first; v < STRIP; ++v, column += LANES)
                w[v].read(layout, pair.tile(column), block, column % TILE_ROWS);
            MRT_NO_UNROLL
            for (int row = 0; row < in.rows; ++row) {
                float *const at = sums + row * PAIR + first;
                F32 total[STRIP];
                MRT_UNROLL
                for (int v = 0; v < STRIP; ++v)
                    total[v] = mul_add(w[v].times(x[row]), x[row].scale, load(at + v * LANES));
                MRT_UNROLL
                for (int v = 0; v < STRIP; ++v)
                    store(at + v * LANES, total[v]);
            }
        }
    }
}

template <int CODES>
MRT_NOINLINE void multiply_exact(const TilePair pair, const Inputs in, float *sums) {
    constexpr int STEPS = BLOCK / DENSE_STEP, STEP_BYTES = block_bytes(CODES) / STEPS;
    for (int64_t step = 0; step < in.blocks * STEPS; ++step) {
        pair.prefetch_lines(step * STEP_BYTES, STEP_BYTES / LINE_BYTES);
        const float *const x =
            in.exact + step / STEPS * in.rows * BLOCK + step % STEPS * DENSE_STEP;
        MRT_NO_UNROLL
        for (int first = 0; first < PAIR; first += STRIP * LANES) {
            F32 w[STRIP][DENSE_STEP];
            MRT_UNROLL
            for (int v = 0, column = first; v < STRIP; ++v, column += LANES)
                load_dense<CODES>(pair.tile(column) + step * STEP_BYTES + column % TILE_ROWS * 4,
                                  w[v]);
            MRT_NO_UNROLL
            for (int row = 0; row < in.rows; ++row) {
                float *const at = sums + row * PAIR + first;
                F32 total[STRIP];
                MRT_UNROLL
                for (int v = 0; v < STRIP; ++v) {
                    total[v] = w[v][0] * x[row * BLOCK];
                    MRT_UNROLL
                    for (int k = 1; k < DENSE_STEP; ++k)
                        total[v] = mul_add(w[v][k], x[row * BLOCK + k], total[v]);
                }
                MRT_UNROLL
                for (int v = 0; v < STRIP; ++v)
                    store(at + v * LANES, load(at + v * LANES) + total[v]);
            }
        }
    }
}

// Fills sums[in.rows][PAIR].
void multiply(const WeightLayout &layout, const TilePair &pair, const Inputs &in, float *sums) {
    for (int i = 0; i < in.rows * PAIR; i += LANES)
        store(sums + i, F32{});
    with_codes(layout.codes, [&](auto codes) {
        constexpr int CODES = decltype(codes)::value;
        // Only these codes come with a scale for each half of a block.
        constexpr int MOST_HALVES = CODES == CODES_4 || CODES == CODES_6 ? 2 : 1;
        if constexpr (is_dense(CODES))
            multiply_exact<CODES>(pair, in, sums);
        else if (layout.subs == 2)
            multiply_rounded<CODES, MOST_HALVES>(layout, pair, in, sums);
        else
            multiply_rounded<CODES, 1>(layout, pair, in, sums);
    });
}

// gates = SiLU(gates) * ups, for one row's PAIR results.
MRT_INLINE void activate(const float *gates, const float *ups, F32 (&y)[PAIR / LANES]) {
    for (int i = 0; i < PAIR / LANES; ++i)
        y[i] = load(gates + i * LANES);
    silu(y);
    for (int i = 0; i < PAIR / LANES; ++i)
        y[i] *= load(ups + i * LANES);
}

// Where a product's results go: y = result + bias + residual.
struct Outputs {
    void *y;
    const void *bias, *residual;
    Operand y_layout, bias_layout, residual_layout;

    // Writes min(count, LANES) columns of a row.
    MRT_INLINE void write(int64_t row, int64_t column, F32 value, int64_t count) const {
        const int64_t *const b = bias_layout.stride, *const r = residual_layout.stride;
        if (bias)
            value += load_any(bias, bias_layout.dtype, column * b[0], count, b[0]);
        if (residual)
            value +=
                load_any(residual, residual_layout.dtype, row * r[0] + column * r[1], count, r[1]);
        const int64_t *const s = y_layout.stride;
        store_any(y, y_layout.dtype, row * s[0] + column * s[1], value, count, s[1]);
    }
};

// About what a byte of weights costs one thread, for this many rows.
constexpr double nanoseconds_a_byte(int rows) {
    return 0.04 + 0.01 * rows;
}

} // namespace

// The one product, for any number of rows: two tiles times a chunk of inputs.
//
// A block of weights is unpacked once, and stays in registers while every row passes it. Each row
// gets the same operations in the same order, so its bits depend on nothing but itself.
#pragma once

#include "inputs.h"

constexpr int PAIR = 2 * TILE_ROWS;   // the results that one product gives for each row
constexpr int STRIP = REGISTERS / 16; // the vectors of weight rows that are in registers at once
constexpr int STRIPS = PAIR / (STRIP * LANES);
// The best on Zen 4 for AVX-512, and on Zen 3 for narrower vectors.
constexpr int PREFETCH_BYTES = LANES == 16 ? 8 << 10 : 1536;
constexpr int SHORT_TILE_BYTES = LANES == 16 ? 32 << 10 : 0;
constexpr int STREAM_BYTES = 8 << 10; // how far ahead a few rows prefetch
// The most rows whose arithmetic takes less time than their weights take to arrive.
template <int CODES>
constexpr int FEW_ROWS = LANES == 16 ? code_bits(CODES) - 1 : 1;

// Two streams of lines. Memory serves them best by turns, and a few at a time.
struct Prefetcher {
    uintptr_t first, second;

    MRT_INLINE void fetch(int lines) {
        MRT_UNROLL
        for (int line = 0; line < lines; ++line, first += LINE_BYTES, second += LINE_BYTES)
            prefetch_far(first), prefetch_far(second);
    }
};

// Tiles 2 * pair and the next, or the last one twice.
struct TilePair {
    const uint8_t *tiles[2];
    int tile_bytes;

    TilePair(const uint8_t *data, const WeightPart &part, int64_t pair, int64_t expert = 0)
        : tile_bytes(part.tile_bytes) {
        tiles[0] = tile_of(data, part, expert * part.tiles + 2 * pair);
        tiles[1] = tiles[0] + (2 * pair + 1 < part.tiles ? tile_bytes : 0);
    }

    // Where vector v of the strip that starts at result `first` has its weights.
    MRT_INLINE const uint8_t *tile(int first, int v = 0) const {
        return first < TILE_ROWS && v * LANES < TILE_ROWS ? tiles[0] : tiles[1];
    }
    static constexpr int row(int first, int v = 0) {
        return first % TILE_ROWS + v * LANES % TILE_ROWS;
    }

    // While reading at `offset`. It keeps ahead in each tile, and then in the next pair's. With
    // short tiles it fetches that pair in order instead, as one stream.
    MRT_INLINE Prefetcher ahead_of(int64_t offset, int lines) const {
        const bool in_order = tile_bytes <= SHORT_TILE_BYTES;
        const int64_t lead = offset + PREFETCH_BYTES;
        const uintptr_t first =
            uintptr_t(tiles[0]) +
            (in_order ? 2 * (tile_bytes + offset) : lead + (lead < tile_bytes ? 0 : tile_bytes));
        return {first, first + (in_order ? lines * LINE_BYTES : tile_bytes)};
    }
};

constexpr int pairs_of(const WeightPart &part) {
    return (part.tiles + 1) / 2;
}

// A block of LANES rows, unpacked.
template <int CODES, bool AFFINE, int SUBS>
struct Unpacked {
    static constexpr int HALVES = SUBS == 2 ? 2 : 1;
    U32 quads[QUADS];
    F32 scales[HALVES], minimums[HALVES];

    MRT_INLINE void read(const WeightLayout &layout, const uint8_t *tile, int block, int row) {
        load_quads<CODES>(tile + codes_offset(layout, block) + 4 * row, quads);
        load_factors(layout, tile + scale_offset(layout, block),
                     tile + sub_scale_offset(layout, block), row, scales);
        if constexpr (AFFINE) {
            load_factors(layout, tile + minimum_offset(layout, block),
                         tile + sub_minimum_offset(layout, block), row, minimums);
            if constexpr (quad_zero(CODES, true) != 0)
                minimums[0] -= scales[0] * float(quad_zero(CODES, true));
        }
    }

    // In units of x's scale. A zero is taken off in integers, which spares a multiplication.
    MRT_INLINE F32 times(const Rounded &x) const {
        constexpr int N = QUADS / HALVES, ZERO = AFFINE ? 0 : quad_zero(CODES, false);
        F32 sum = {};
        MRT_UNROLL
        for (int half = 0; half < HALVES; ++half) {
            const I32 negated = splat(x.negated_sums[HALVES - 1 + half]);
            const F32 dot = to_float(dot_bytes<quad_bits(CODES), N>(
                negated * ZERO, quads + half * N, x.codes + 4 * half * N));
            sum = half ? mul_add(dot, scales[half], sum) : dot * scales[half];
            if constexpr (AFFINE)
                sum = mul_add(-minimums[half], to_float(negated), sum);
        }
        return sum;
    }
};

// A few rows wait for memory alone, which serves a single stream in order a third faster than two
// on Zen 5. So they take a whole tile at a time, with the first row's sums in registers.
template <int CODES, bool AFFINE, int SUBS, int LINES>
MRT_INLINE void multiply_few_rows(const WeightLayout &layout, const uint8_t *tile, const Inputs &in,
                                  float *sums) {
    constexpr int VECTORS = TILE_ROWS / LANES;
    const int mean_block_bytes = layout.group_bytes >> layout.group_shift;
    const int rows = FEW_ROWS<CODES> > 1 ? in.rows : 1;
    F32 total[VECTORS] = {};
    for (int block = 0; block < in.blocks; ++block) {
        const Rounded *const x = in.rounded + block * rows;
        MRT_UNROLL
        for (int line = 0; line < LINES; ++line)
            prefetch(uintptr_t(tile) + block * mean_block_bytes + STREAM_BYTES + line * LINE_BYTES);
        MRT_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
            Unpacked<CODES, AFFINE, SUBS> w;
            w.read(layout, tile, block, v * LANES);
            total[v] = mul_add(w.times(*x), x->scale, total[v]);
            MRT_NO_UNROLL
            for (int row = 1; row < rows; ++row) {
                float *const at = sums + row * PAIR + v * LANES;
                store(at, mul_add(w.times(x[row]), x[row].scale, load(at)));
            }
        }
    }
    MRT_UNROLL
    for (int v = 0; v < VECTORS; ++v)
        store(sums + v * LANES, total[v]);
}

template <int CODES, bool AFFINE, int SUBS>
MRT_NOINLINE void multiply_rounded(const WeightLayout &given, const TilePair &tiles,
                                   const Inputs &inputs, float *sums) {
    // Copies, which no store can be thought to change.
    const TilePair pair = tiles;
    const Inputs in = inputs;
    WeightLayout layout = given;
    // As constants, these fold the arithmetic on offsets away. Only MLX's layouts vary.
    layout.codes = CODES, layout.affine = AFFINE, layout.subs = SUBS;
    if (SUBS || !AFFINE)
        layout.scale_dtype = CODES == CODES_FP4 ? BFLOAT16 : FLOAT16,
        layout.group_shift = SUBS ? 3 : 0;
    constexpr int LINES = code_bits(CODES) + 1; // which cover a block and its share of a head
    if (in.rows <= FEW_ROWS<CODES>) {
        for (int first = 0; first < PAIR; first += TILE_ROWS)
            multiply_few_rows<CODES, AFFINE, SUBS, LINES>(layout, pair.tile(first), in,
                                                          sums + first);
        return;
    }
    const int mean_block_bytes = layout.group_bytes >> layout.group_shift;
    const Rounded *x = in.rounded;
    for (int block = 0; block < in.blocks; ++block, x += in.rows) {
        Prefetcher ahead = pair.ahead_of(block * mean_block_bytes, LINES);
        ahead.fetch(LINES % STRIPS);
        MRT_NO_UNROLL
        for (int first = 0; first < PAIR; first += STRIP * LANES) {
            ahead.fetch(LINES / STRIPS);
            Unpacked<CODES, AFFINE, SUBS> w[STRIP];
            MRT_UNROLL
            for (int v = 0; v < STRIP; ++v)
                w[v].read(layout, pair.tile(first, v), block, TilePair::row(first, v));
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

// Whether a format of sources.py has this layout.
constexpr bool occurs(int codes, bool affine, int subs) {
    switch (codes) {
    case CODES_2:
        return affine && subs != 1;
    case CODES_4:
    case CODES_5:
        return subs == 0 || (affine && subs == 1);
    case CODES_TABLE:
        return !affine && subs < 2;
    case CODES_3:
    case CODES_6:
        return subs == (affine ? 0 : 2);
    case CODES_ODD:
    case CODES_FP4:
        return !affine && subs == (codes == CODES_ODD);
    default:
        return subs == 0;
    }
}

template <int CODES, int KIND = 0>
MRT_INLINE void multiply_quantized(const WeightLayout &layout, const TilePair &pair,
                                   const Inputs &in, float *sums) {
    constexpr int AFFINE = KIND % 2, SUBS = KIND / 2;
    if constexpr (occurs(CODES, AFFINE, SUBS))
        if (layout.affine == AFFINE && layout.subs == SUBS)
            return multiply_rounded<CODES, AFFINE, SUBS>(layout, pair, in, sums);
    if constexpr (KIND < 5)
        multiply_quantized<CODES, KIND + 1>(layout, pair, in, sums);
}

template <int CODES>
MRT_NOINLINE void multiply_exact(const TilePair &tiles, const Inputs &inputs, float *sums) {
    const TilePair pair = tiles;
    const Inputs in = inputs;
    constexpr int STEPS = BLOCK / DENSE_STEP, STEP_BYTES = block_bytes(CODES) / STEPS;
    constexpr int LINES = STEP_BYTES / LINE_BYTES;
    for (int64_t step = 0; step < in.blocks * STEPS; ++step) {
        Prefetcher ahead = pair.ahead_of(step * STEP_BYTES, LINES);
        ahead.fetch(LINES % STRIPS);
        const float *const x =
            in.exact + step / STEPS * in.rows * BLOCK + step % STEPS * DENSE_STEP;
        MRT_NO_UNROLL
        for (int first = 0; first < PAIR; first += STRIP * LANES) {
            ahead.fetch(LINES / STRIPS);
            F32 w[STRIP][DENSE_STEP];
            MRT_UNROLL
            for (int v = 0; v < STRIP; ++v)
                load_dense<CODES>(
                    pair.tile(first, v) + step * STEP_BYTES + 4 * TilePair::row(first, v), w[v]);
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
        if constexpr (is_dense(CODES))
            multiply_exact<CODES>(pair, in, sums);
        else
            multiply_quantized<CODES>(layout, pair, in, sums);
    });
}

// About what a byte of weights costs one thread, for this many rows.
constexpr double nanoseconds_a_byte(int rows) {
    return 0.04 + 0.01 * rows;
}

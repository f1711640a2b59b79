// Activations as the products read them: block after block, and within a block row after row.
#pragma once

#include "tile.h"

constexpr int BLOCK_VECTORS = BLOCK / LANES;
// The most rows that are multiplied at once. Their sums stay in the first cache, and they in the
// second.
constexpr int CHUNK_ROWS = 128;

// The size of the fewest equal pieces, of at most `most` each, that hold `count`.
constexpr int evenly(int count, int most) {
    return ceil_div(count, ceil_div(count, most));
}

// A block rounded to 8 bits, for quantised weights.
struct Rounded {
    int8_t codes[BLOCK];
    float scale;
    int32_t negated_sums[3]; // of all the codes, of the first half, and of the second
};

// Which forms the weights of a call need.
struct Forms {
    bool rounded = false, exact = false;

    void add(const WeightPart &part) { (is_dense(part.layout.codes) ? exact : rounded) = true; }
};

MRT_INLINE void round_block(const F32 (&x)[BLOCK_VECTORS], Rounded &to) {
    I32 sizes = {}; // as integers, among which NaN is the largest, so that it reaches the results
    for (const F32 part : x)
        sizes = max(sizes, I32(abs(part)));
    const float largest = bit_cast<float>(reduce_max(sizes));
    const float inverse = largest > 0x1p-120f ? 127 / largest : 0;
    U32 sums = {}; // the second half's in the upper 16 bits
    MRT_UNROLL
    for (int i = 0; i < BLOCK_VECTORS; ++i) {
        const U32 codes = U32(mul_add(x[i], inverse, splat(ROUNDER))) - U32(splat(ROUNDER));
        store_bytes(to.codes + i * LANES, I32(codes));
        sums += i < BLOCK_VECTORS / 2 ? codes : codes << 16;
    }
    const uint32_t both = reduce_sum(sums);
    const int first = int16_t(both), second = int32_t(both - first) >> 16;
    to.scale = largest * (1.f / 127);
    to.negated_sums[0] = -first - second, to.negated_sums[1] = -first, to.negated_sums[2] = -second;
}

struct Inputs {
    Rounded *rounded;
    float *exact;
    int rows, blocks;

    static Inputs take(Arena &arena, Forms forms, int rows, int width) {
        const int blocks = ceil_div(width, BLOCK);
        const int64_t count = int64_t(rows) * blocks;
        return {forms.rounded ? arena.take<Rounded>(count) : nullptr,
                forms.exact ? arena.take<float>(count * BLOCK) : nullptr, rows, blocks};
    }

    // The room that follows `first` rows, for `count` of them.
    Inputs slice(int first, int count) const {
        const int64_t skipped = int64_t(first) * blocks;
        return {rounded ? rounded + skipped : nullptr, exact ? exact + skipped * BLOCK : nullptr,
                count, blocks};
    }

    MRT_INLINE void put(int row, int block, const F32 (&x)[BLOCK_VECTORS]) const {
        const int64_t at = int64_t(block) * rows + row;
        if (rounded)
            round_block(x, rounded[at]);
        for (int i = 0; exact && i < BLOCK_VECTORS; ++i)
            store(exact + at * BLOCK + i * LANES, x[i]);
    }
};

// The argument x, and the norm that it goes through first, if any.
struct Activations {
    const void *x, *norm;
    Operand x_layout, norm_layout;
    int width;
    float eps;

    MRT_INLINE F32 at(int64_t row, int k) const {
        return load_any(x, x_layout.dtype, row * x_layout.stride[0] + k, width - k);
    }

    MRT_INLINE F32 normed(int64_t row, int k, float factor) const {
        const int64_t stride = norm_layout.stride[0];
        if (!norm)
            return at(row, k);
        return at(row, k) * factor *
               load_any(norm, norm_layout.dtype, k * stride, width - k, stride);
    }

    float norm_factor(int64_t row) const {
        if (!norm)
            return 1;
        F32 squares = {};
        for (int k = 0; k < width; k += LANES)
            squares += at(row, k) * at(row, k);
        return 1 / __builtin_sqrtf(reduce_sum(squares) / width + eps);
    }

    void prepare(int64_t row, const Inputs &inputs, int to_row) const {
        const Inputs to = inputs; // which no store can be thought to change
        const float factor = norm_factor(row);
        int block = 0;
        if (x_layout.dtype == FLOAT32 &&
            (!norm || (norm_layout.dtype == FLOAT32 && norm_layout.stride[0] == 1))) {
            const float *const from = static_cast<const float *>(x) + row * x_layout.stride[0];
            const float *const weights = static_cast<const float *>(norm);
            for (const int whole = width / BLOCK; block < whole; ++block) {
                F32 values[BLOCK_VECTORS];
                for (int i = 0, k = block * BLOCK; i < BLOCK_VECTORS; ++i, k += LANES)
                    values[i] =
                        weights ? load(from + k) * factor * load(weights + k) : load(from + k);
                to.put(to_row, block, values);
            }
        }
        for (; block < to.blocks; ++block) {
            F32 values[BLOCK_VECTORS] = {};
            for (int i = 0, k = block * BLOCK; i < BLOCK_VECTORS && k < width; ++i, k += LANES)
                values[i] = normed(row, k, factor);
            to.put(to_row, block, values);
        }
    }

    double nanoseconds(int rows) const { return 0.3 * rows * width; }

    // Calls body(row) for some rows, each about as costly as `prepare`. A thread takes neighbours,
    // because their blocks share cache lines.
    template <typename Body>
    void for_rows(Cpu cpu, int rows, const Body &body) const {
        constexpr int RUN = 4;
        parallel(cpu.threads_for(nanoseconds(rows)), ceil_div(rows, RUN), [&](int64_t run, int) {
            for (int row = run * RUN; row < rows && row < (run + 1) * RUN; ++row)
                body(row);
        });
    }
};

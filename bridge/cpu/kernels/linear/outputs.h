// What becomes of a product's sums.
#pragma once

#include "../elementwise/activation.h"
#include "multiply.h"

// Adds `count` <= PAIR columns of an expert's bias [experts, N] to the sums of some rows.
void add_bias(const void *bias, const Operand &layout, int64_t expert, int64_t column, int count,
              int rows, float *sums) {
    const int64_t *const b = layout.stride;
    for (int i = 0; bias && i < min(count, PAIR); i += LANES) {
        const F32 terms =
            load_any(bias, layout.dtype, expert * b[0] + (column + i) * b[1], count - i, b[1]);
        for (int row = 0; row < rows; ++row)
            store(sums + row * PAIR + i, load(sums + row * PAIR + i) + terms);
    }
}

// The end of a gated product.
struct Gate {
    const Gating &gating;
    const void *gate_bias, *up_bias;

    // `sums` holds the gates of some rows and then their ups. The results replace the gates.
    MRT_INLINE void apply(int64_t expert, int64_t column, int count, int rows, float *sums) const {
        add_bias(gate_bias, gating.gate_bias, expert, column, count, rows, sums);
        add_bias(up_bias, gating.up_bias, expert, column, count, rows, sums + rows * PAIR);
        const int activation = gating.activation;
        const float limit = gating.limit;
        for (int row = 0; row < rows; ++row) {
            F32 gates[PAIR / LANES], ups[PAIR / LANES];
            load_vectors(sums, FLOAT32, row * PAIR, gates);
            load_vectors(sums, FLOAT32, (rows + row) * PAIR, ups);
            gate_vectors(activation, limit, gates, ups);
            store_vectors(sums, FLOAT32, row * PAIR, gates);
        }
    }
};

// Where a product's results go: y = result + bias + residual.
struct Outputs {
    void *y;
    const void *bias, *residual;
    Operand y_layout, bias_layout, residual_layout;

    // Writes `count` <= PAIR columns of some rows, from results `step` floats apart.
    void write(int64_t first_row, int rows, int64_t column, int count, const float *results,
               int64_t step) const {
        const auto plain = [](const Operand &a) { return a.dtype == FLOAT32 && a.stride[1] == 1; };
        const int64_t *const b = bias_layout.stride, *const r = residual_layout.stride,
                             *const s = y_layout.stride;
        if (count == PAIR && !bias && plain(y_layout) && (!residual || plain(residual_layout))) {
            const float *const terms = static_cast<const float *>(residual);
            float *const to = static_cast<float *>(y);
            const int64_t term_step = r[0], to_step = s[0];
            for (int64_t row = first_row; row < first_row + rows; ++row, results += step)
                for (int i = 0; i < PAIR; i += LANES)
                    store(to + row * to_step + column + i,
                          terms ? load(results + i) + load(terms + row * term_step + column + i)
                                : load(results + i));
            return;
        }
        for (int64_t row = first_row; row < first_row + rows; ++row, results += step) {
            for (int64_t i = 0, n = column; i < count; i += LANES, n += LANES) {
                F32 value = load(results + i);
                if (bias)
                    value += load_any(bias, bias_layout.dtype, n * b[0], count - i, b[0]);
                if (residual)
                    value += load_any(residual, residual_layout.dtype, row * r[0] + n * r[1],
                                      count - i, r[1]);
                store_any(y, y_layout.dtype, row * s[0] + n * s[1], value, count - i, s[1]);
            }
        }
    }
};

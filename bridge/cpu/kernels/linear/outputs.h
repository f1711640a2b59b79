// What becomes of a product's sums.
#pragma once

#include "multiply.h"

namespace {

// y = SiLU(gates) * ups, for one row's PAIR results.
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

} // namespace

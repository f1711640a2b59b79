// The epilogue of a gemm without split-K: results go from the matrix fragments straight to y.
//
// It takes what a model's layers need: float32 arrays, parts of an even number of rows, no biases.
#pragma once

#include "fragments.h"
#include "split_k.h"

// Stores a pair for each band, of which those within `rows` from `row` exist.
template <int Bands>
inline void store_in_bands(constant ProductParams &p, thread const float2 *values, int row,
                           int rows, int column, device uchar *y) {
    device uint *to = pair_in_bands(p, y, row, column);
    const int to_next_group =
        int(bands_start(1, p.y_bands, p.parts[0].rows)) - (p.y_bands - 1) * BAND_CELLS;
    int left = p.y_bands - int(uint(row) / BAND % uint(p.y_bands));
    UNROLL for (int band = 0; band < Bands; ++band) {
        if (band * BAND < rows)
            *to = rounded_pair(bf16(), values[band].x, values[band].y);
        to += 4 * (left == 1 ? to_next_group : BAND_CELLS);
        left = left == 1 ? p.y_bands : left - 1;
    }
}

// `sums` are by tile and band. If `Gated`, they are a gate's tile and the same tile of `up`, and
// the activation is SiLU if `Plain`, or else GELU.
template <bool Gated, bool Plain, int Span, int Bands>
inline void store_directly(constant ProductParams &p, thread float4 (*sums)[Bands],
                           Fragments fragments, SplitK split, int first_row,
                           const device float *residual, device float *y) {
    // A cell's two results are neighbours in a row of y.
    UNROLL for (int i = 0; i < (Gated ? 2 : 2 * Span); ++i) {
        const int t = i / 2, cell = i % 2, own = t * TILE_ROWS + 2 * fragments.row(cell);
        const int row = first_row + fragments.column(cell), column = split.column + own;
        const int rows = own < split.columns ? p.rows - row : 0;
        float2 values[Bands];
        const device float *from = residual + along(p.residual, 0, row) + column;
        UNROLL for (int band = 0; band < Bands; ++band, from += along(p.residual, 0, BAND)) {
            values[band] = float2(0.0f);
            if (!Gated && p.residual.present && band * BAND < rows)
                values[band] = *(const device float2 *)from;
        }
        UNROLL for (int n = 0; n < 2 * Bands; ++n) {
            const float sum = sums[t][n / 2][cell + n % 2 * 2];
            const float up = sums[Span - 1][n / 2][cell + n % 2 * 2];
            const int activation = Plain ? ACTIVATION_SILU : ACTIVATION_GELU_TANH;
            values[n / 2][n % 2] += Gated ? gated(activation, 0.0f, sum, up) : sum;
        }
        if (Gated && p.y_bands) {
            store_in_bands<Bands>(p, values, row, rows, column, (device uchar *)y);
            continue;
        }
        device float *to = y + along(p.y, 0, row) + column;
        UNROLL for (int band = 0; band < Bands; ++band, to += along(p.y, 0, BAND)) {
            if (band * BAND < rows)
                *(device float2 *)to = values[band];
        }
    }
}

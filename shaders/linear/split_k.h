// Split-K reduction and epilogue of the matmul kernels, gemv and gemm.
#pragma once

#include "activations.h"
#include "common/tile.h"
#include "elementwise/activation.h"

#define MOST_SIMDS 8

// Each SIMD group leaves `Count` sums at a time.
template <int Count>
struct SplitMemory {
    float4 sums[MOST_SIMDS * Count / 4];
    float squares[MOST_SIMDS * 4]; // of each row of x, without matrix units
    CodeTable table;
    TileProbe probe;
};

// A SIMD group's place among those that share its unit (ProductParams).
struct SplitK {
    int size, member;
    int part, tile;      // the tile counts from the part's first
    int first_step;      // beyond K if it has no unit
    int column, columns; // the unit's first in y, and how many of its part are left from there
};

template <int Span>
inline SplitK split_of(constant ProductParams &p, Place at) {
    SplitK split;
    split.size = p.splits << p.gated;
    // Quotients of such small numbers are exact in floats, which spares two integer divisions.
    const float inverse = fast::divide(1.0f, float(split.size));
    const int units = int((float(at.threads / 32u) + 0.5f) * inverse);
    const int own = int((float(at.simd) + 0.5f) * inverse), unit = int(at.group.y) * units + own;
    int part = 0;
    ROLLED for (int i = 1; i < p.part_count; ++i) part += int(unit >= p.parts[i].first_tile);
    split.member = int(at.simd) - own * split.size;
    const bool up = split.member >= p.splits;
    split.part = part + int(up);
    split.tile = (unit - p.parts[part].first_tile) * Span;
    split.first_step = unit < p.units ? split.member - (up ? p.splits : 0) : p.width / STEP + 1;
    split.column = p.parts[part].first_row + split.tile * TILE_ROWS;
    split.columns = p.parts[part].rows - split.tile * TILE_ROWS;
    return split;
}

// Where two neighbouring results go, with `y_bands`.
inline device uint *pair_in_bands(constant ProductParams &p, device uchar *y, uint row,
                                  uint column) {
    const long cell = cell_of_piece(row, column / 8u, p.y_bands, p.parts[0].rows);
    return (device uint *)y + 4 * cell + column % 8u / 2u;
}

// The arrays that the epilogue reads and writes.
struct Epilogue {
    const device uchar *bias, *gate_bias, *up_bias, *residual;
    device uchar *y;
    int expert;
};

// A thread's share of its unit's next results, which are [Rows][Columns] in threadgroup memory. It
// takes WIDTH neighbouring columns, in up to SHARE rows.
// `Plain` says that any gate is SiLU with no biases. Most layers then do not pay for the options.
template <bool Plain, int Rows, int Columns>
struct Results {
    enum { WIDTH = Rows < BAND ? 1 : 4, ACROSS = Columns / WIDTH, COUNT = Rows * Columns };
    enum { SHARE = (Rows * ACROSS + 31) / 32 };

    int first_row, column, count;     // `count` of its columns are not padding
    int own_row, row_stride, end_row; // from the first
    float4 addends[SHARE];

    bool has(int i) const thread { return own_row + i * row_stride < end_row; }

    bool whole(constant Operand &array) const thread {
        return WIDTH == 4 && count >= 4 && column % 4 == 0 && array.aligned &&
               array.dtype == FLOAT32;
    }

    float4 read(const device uchar *base, constant Operand &array, int row) const thread {
        float4 values = float4(0.0f);
        if (!array.present)
            return values;
        const long start = along(array, 0, row) + along(array, 1, column);
        if (whole(array))
            return load4((const device float *)base + start);
        UNROLL for (int j = 0; j < WIDTH; ++j) {
            values[j] = load_any(base, array.dtype, start + along(array, 1, j < count ? j : 0));
        }
        return values;
    }

    void write(device uchar *base, constant Operand &array, int row, float4 values) const thread {
        const long start = along(array, 0, row) + along(array, 1, column);
        if (whole(array))
            return store4((device float *)base + start, values);
        UNROLL for (int j = 0; j < WIDTH; ++j) {
            if (j < count)
                store_any(base, array.dtype, start + along(array, 1, j), values[j]);
        }
    }

    // Call it before the barrier: it starts the loads of the residual.
    void fetch(constant ProductParams &p, Epilogue to, SplitK split, int first, Place at) thread {
        const int own_column = int(at.lane % ACROSS) * WIDTH;
        first_row = first;
        column = split.column + own_column;
        count = split.columns - own_column;
        own_row = int((32u * uint(split.member) + at.lane) / ACROSS);
        row_stride = 32 / ACROSS * split.size;
        end_row = count > 0 ? min(p.rows - first, Rows) : 0;
        UNROLL for (int i = 0; i < SHARE; ++i) {
            addends[i] = float4(0.0f);
            if (has(i))
                addends[i] = read(to.residual, p.residual, first + own_row + i * row_stride);
        }
    }

    // Adds up what `splits` SIMD groups have left, `apart` floats from each other.
    static float4 gather(const threadgroup float *from, int splits, int apart) {
        float4 sums = float4(0.0f);
        ROLLED for (int i = 0; WIDTH == 4 && i < splits; ++i) sums +=
            *(const threadgroup float4 *)(from + i * apart);
        ROLLED for (int first = 0; WIDTH == 1 && first < splits; first += 4) {
            UNROLL for (int i = 0; i < 4; ++i) sums.x +=
                first + i < splits ? from[(first + i) * apart] : 0.0f;
        }
        return sums;
    }

    void finish(constant ProductParams &p, Epilogue to, threadgroup SplitMemory<COUNT> &memory,
                SplitK split, Place at) const thread {
        const int leader = int(at.simd) - split.member;
        UNROLL for (int i = 0; i < SHARE; ++i) {
            if (!has(i))
                return;
            const int row = own_row + i * row_stride;
            const threadgroup float *sums = (const threadgroup float *)memory.sums +
                                            leader * COUNT + row * Columns +
                                            int(at.lane % ACROSS) * WIDTH;
            const float4 bias = read(to.bias, p.bias, to.expert);
            float factor = 1.0f;
            if (Rows < BAND && p.norm.present)
                factor = norm_factor(gather(memory.squares + leader * Rows + row, p.splits, Rows).x,
                                     p.width, p.eps);
            float4 values = gather(sums, p.splits, COUNT) * factor;
            if (p.gated) {
                constant Gating &gating = p.gating;
                float4 ups = gather(sums + p.splits * COUNT, p.splits, COUNT) * factor;
                if (!Plain) {
                    values += read(to.gate_bias, gating.gate_bias, to.expert);
                    ups += read(to.up_bias, gating.up_bias, to.expert);
                }
                const int activation = Plain ? int(ACTIVATION_SILU) : gating.activation;
                UNROLL for (int j = 0; j < WIDTH; ++j) {
                    values[j] = gated(activation, gating.limit, values[j], ups[j]);
                }
            }
            if (WIDTH == 4 && p.y_bands) {
                *(device uint2 *)pair_in_bands(p, to.y, first_row + row, column) =
                    uint2(rounded_pair(bf16(), values.x, values.y),
                          rounded_pair(bf16(), values.z, values.w));
            } else {
                write(to.y, p.y, first_row + row, values + bias + addends[i]);
            }
        }
    }
};

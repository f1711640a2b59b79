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
    const int shift = p.split_shift + p.gated;
    const int unit = int((at.group.y * (at.threads / 32u) + at.simd) >> uint(shift));
    int part = 0;
    ROLLED for (int i = 1; i < p.part_count; ++i) part += int(unit >= p.parts[i].first_tile);
    SplitK split;
    split.size = 1 << shift;
    split.member = int(at.simd) & (split.size - 1);
    split.part = part + (split.member >> p.split_shift);
    split.tile = (unit - p.parts[part].first_tile) * Span;
    split.first_step =
        unit < p.units ? split.member & ((1 << p.split_shift) - 1) : p.width / STEP + 1;
    split.column = p.parts[part].first_row + split.tile * TILE_ROWS;
    split.columns = p.parts[part].rows - split.tile * TILE_ROWS;
    return split;
}

// What the epilogue reads and writes.
struct Epilogue {
    const device uchar *bias, *gate_bias, *up_bias, *residual;
    device uchar *y;
    int expert;

    uint bias_bits(const device uchar *base, constant Operand &array, int column) const thread {
        return load_bits(base, array.dtype, along(array, 0, expert) + along(array, 1, column),
                         true);
    }
};

// A thread's share of its unit's next results, which are [Rows][Columns] in threadgroup memory.
template <int Rows, int Columns>
struct Results {
    enum { COUNT = Rows * Columns, SHARE = (COUNT + 31) / 32, AT_ONCE = SHARE == 1 ? 4 : 1 };

    int first_row, column;
    int own_row, row_stride, end_row; // from the first; there are none if the column is padding
    uint bias_bits, residual_bits[SHARE];

    // Call it before the barrier: it starts the loads that `finish` needs.
    void fetch(constant ProductParams &p, Epilogue to, SplitK split, int first, Place at) thread {
        const int own_column = int(at.lane % Columns);
        first_row = first;
        column = split.column + own_column;
        own_row = int((32u * uint(split.member) + at.lane) / Columns);
        row_stride = 32 / Columns * split.size;
        end_row = own_column < split.columns ? min(p.rows - first, Rows) : 0;
        bias_bits = 0u;
        UNROLL for (int i = 0; i < SHARE; ++i) residual_bits[i] = 0u;
        if (!has(0))
            return;
        if (p.bias.present)
            bias_bits = to.bias_bits(to.bias, p.bias, column);
        if (!p.residual.present)
            return;
        long index = along(p.residual, 0, first + own_row) + along(p.residual, 1, column);
        const long step = along(p.residual, 0, row_stride);
        UNROLL for (int i = 0; i < SHARE; ++i, index += step) {
            residual_bits[i] = load_bits(to.residual, p.residual.dtype, index, has(i));
        }
    }

    bool has(int i) const thread { return own_row + i * row_stride < end_row; }

    template <typename T>
    void write(device T *to, long step, thread const float *values) const thread {
        UNROLL for (int i = 0; i < SHARE; ++i, to += step) {
            if (has(i))
                store(to, values[i]);
        }
    }

    // Adds up what `splits` SIMD groups have left, `apart` from each other and rows `down`.
    void gather(const threadgroup float *from, int splits, int apart, int down,
                thread float *sums) const thread {
        UNROLL for (int i = 0; i < SHARE; ++i) sums[i] = 0.0f;
        ROLLED for (int first = 0; first < splits; first += AT_ONCE) {
            UNROLL for (int i = 0; i < SHARE * AT_ONCE; ++i) {
                const int row = min(own_row + i % SHARE * row_stride, Rows - 1);
                const int part = first + i / SHARE;
                sums[i % SHARE] += part < splits ? from[part * apart + row * down] : 0.0f;
            }
        }
    }

    void finish(constant ProductParams &p, Epilogue to, threadgroup SplitMemory<COUNT> &memory,
                SplitK split, Place at) const thread {
        if (!has(0))
            return;
        const int leader = int(at.simd) - split.member, splits = 1 << p.split_shift;
        const threadgroup float *sums =
            (const threadgroup float *)memory.sums + leader * COUNT + int(at.lane % Columns);
        float values[SHARE], factors[SHARE], ups[SHARE];
        gather(sums, splits, COUNT, Columns, values);
        UNROLL for (int i = 0; i < SHARE; ++i) factors[i] = 1.0f;
        if (Rows < BAND && p.norm.present) {
            gather(memory.squares + leader * Rows, splits, Rows, 1, factors);
            UNROLL for (int i = 0; i < SHARE; ++i) {
                factors[i] = norm_factor(factors[i], p.width, p.eps);
                values[i] *= factors[i];
            }
        }
        if (p.gated) {
            gather(sums + splits * COUNT, splits, COUNT, Columns, ups);
            constant Gating &gating = p.gating;
            float2 biases = float2(0.0f);
            if (gating.gate_bias.present) {
                const uint gate = to.bias_bits(to.gate_bias, gating.gate_bias, column);
                const uint up = to.bias_bits(to.up_bias, gating.up_bias, column);
                biases = float2(from_bits(gate, gating.gate_bias.dtype),
                                from_bits(up, gating.up_bias.dtype));
            }
            UNROLL for (int i = 0; i < SHARE; ++i) {
                values[i] = gated(gating.activation, gating.limit, values[i] + biases.x,
                                  fma(ups[i], factors[i], biases.y));
            }
        }
        if (p.bias.present || p.residual.present) {
            const float addend = from_bits(bias_bits, p.bias.dtype);
            UNROLL for (int i = 0; i < SHARE; ++i) {
                values[i] = values[i] + addend + from_bits(residual_bits[i], p.residual.dtype);
            }
        }
        const long start = along(p.y, 0, first_row + own_row) + along(p.y, 1, column);
        const long step = along(p.y, 0, row_stride);
        if (p.y.dtype == FLOAT32)
            write((device float *)to.y + start, step, values);
        else if (p.y.dtype == FLOAT16)
            write((device half *)to.y + start, step, values);
        else
            write((device bf16 *)to.y + start, step, values);
    }
};

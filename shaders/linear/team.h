// How the SIMD groups of a product share out its tiles, and finish their sums together.
#pragma once

#include "activations.h"
#include "common/gates.h"
#include "common/tile.h"

#define MOST_SIMDS 8

// Each SIMD group leaves `Count` sums at a time.
template <int Count>
struct TeamMemory {
    float4 sums[MOST_SIMDS * Count / 4];
    float squares[MOST_SIMDS * 4]; // of each row of x, without matrix units
    CodeTable table;
    TileProbe probe;
};

// A SIMD group's place in the team of its unit (ProductParams).
struct Team {
    int size, member;
    int part, tile;      // the tile counts from the part's first
    int first_step;      // beyond K if the team has no unit
    int column, columns; // the unit's first in y, and how many of its part are left from there
};

template <int Span>
inline Team team_of(constant ProductParams &p, Place at) {
    const int shift = p.split_shift + p.gated;
    const int unit = int((at.group.y * (at.threads / 32u) + at.simd) >> uint(shift));
    int part = 0;
    ROLLED for (int i = 1; i < p.part_count; ++i) part += int(unit >= p.parts[i].first_tile);
    Team team;
    team.size = 1 << shift;
    team.member = int(at.simd) & (team.size - 1);
    team.part = part + (team.member >> p.split_shift);
    team.tile = (unit - p.parts[part].first_tile) * Span;
    team.first_step =
        unit < p.units ? team.member & ((1 << p.split_shift) - 1) : p.width / STEP + 1;
    team.column = p.parts[part].first_row + team.tile * TILE_ROWS;
    team.columns = p.parts[part].rows - team.tile * TILE_ROWS;
    return team;
}

// A thread's share of its team's next results, which are [Rows][Columns] in threadgroup memory.
template <int Rows, int Columns>
struct Results {
    enum { COUNT = Rows * Columns, SHARE = (COUNT + 31) / 32, AT_ONCE = SHARE == 1 ? 4 : 1 };

    int first_row, column;
    int own_row, row_stride, end_row; // from the first; there are none if the column is padding
    uint bias_bits, residual_bits[SHARE];

    // Call it before the barrier: it starts the loads that `finish` needs.
    void fetch(constant ProductParams &p, const device uchar *bias, const device uchar *residual,
               Team team, int first, Place at) thread {
        const int own_column = int(at.lane % Columns);
        first_row = first;
        column = team.column + own_column;
        own_row = int((32u * uint(team.member) + at.lane) / Columns);
        row_stride = 32 / Columns * team.size;
        end_row = own_column < team.columns ? min(p.rows - first, Rows) : 0;
        bias_bits = 0u;
        UNROLL for (int i = 0; i < SHARE; ++i) residual_bits[i] = 0u;
        if (!has(0))
            return;
        if (p.bias.present)
            bias_bits = load_bits(bias, p.bias.dtype, along(p.bias, 0, column), true);
        if (!p.residual.present)
            return;
        long index = along(p.residual, 0, first + own_row) + along(p.residual, 1, column);
        const long step = along(p.residual, 0, row_stride);
        UNROLL for (int i = 0; i < SHARE; ++i, index += step) {
            residual_bits[i] = load_bits(residual, p.residual.dtype, index, has(i));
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
                const int split = first + i / SHARE;
                sums[i % SHARE] += split < splits ? from[split * apart + row * down] : 0.0f;
            }
        }
    }

    void finish(constant ProductParams &p, device uchar *y, threadgroup TeamMemory<COUNT> &memory,
                Team team, Place at) const thread {
        if (!has(0))
            return;
        const int leader = int(at.simd) - team.member, splits = 1 << p.split_shift;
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
            UNROLL for (int i = 0; i < SHARE; ++i) {
                values[i] = silu(values[i]) * ups[i] * factors[i];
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
            write((device float *)y + start, step, values);
        else if (p.y.dtype == FLOAT16)
            write((device half *)y + start, step, values);
        else
            write((device bf16 *)y + start, step, values);
    }
};

// The product of a tile with a few rows of x, without matrix units.
//
// In a step, four lanes share a block. Each takes four rows of the tile, and brings a quarter of x.
#pragma once

#include "activations.h"

template <long Known, int Rows>
struct Dots {
    Row x[Rows], norm;
    bool normed;
    int width;
    float4 sums[Rows];
    float squares[Rows];

    void clear() thread {
        UNROLL for (int r = 0; r < Rows; ++r) {
            sums[r] = float4(0.0f);
            squares[r] = 0.0f;
        }
    }

    // Leaves the sums of the tile's rows 4 * lane and on in lanes 0 to 3.
    void reduce() thread {
        UNROLL for (int distance = 4; distance < 32; distance *= 2) {
            UNROLL for (int r = 0; r < Rows; ++r) {
                sums[r] += simd_shuffle_xor(sums[r], ushort(distance));
            }
        }
    }
};

// Scales apply to the sums over a block, or over its halves:
// scale * (sum of codes * x) + minimum * (sum of x).
template <int Codes, int Most, long Known, int Rows>
inline void add_block(thread Dots<Known, Rows> &dots, thread const Block<Codes, 4, Most> &block,
                      WeightLayout layout, thread const Weighted *inputs, int count,
                      threadgroup const CodeTable &table) {
    float x[Rows][8], totals[Rows];
    float4 sums[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) {
        inputs[r].widen(dots.x[r], dots.norm, dots.normed, count, dots.squares[r], x[r]);
        totals[r] = ((x[r][0] + x[r][1]) + (x[r][2] + x[r][3])) +
                    ((x[r][4] + x[r][5]) + (x[r][6] + x[r][7]));
        if (has_minimum(Codes))
            totals[r] += quad_shuffle_xor(totals[r], ushort(1));
        UNROLL for (int i = 0; i < 8; ++i) x[r][i] *= code_factor(Codes, i);
        sums[r] = float4(0.0f);
    }

    const bool halves = layout.subs == 2;
    const Scales scales = block.scales(layout);
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        float4 codes[8];
        block.unpack(quarter, table, codes);
        UNROLL for (int i = 0; i < 8 * Rows; ++i) {
            const float value = quad_broadcast(x[i % Rows][i / Rows], ushort(quarter));
            sums[i % Rows] = fma(codes[i / Rows], float4(value), sums[i % Rows]);
        }
        if (quarter != 3 && !(quarter == 1 && halves))
            continue;
        UNROLL for (int r = 0; r < Rows; ++r) {
            dots.sums[r] = fma(scales.scale[quarter / 2], sums[r], dots.sums[r]);
            sums[r] = float4(0.0f);
            if (!has_minimum(Codes))
                continue;
            const float total = halves ? quad_broadcast(totals[r], ushort(quarter))
                                       : totals[r] + quad_shuffle_xor(totals[r], ushort(2));
            dots.sums[r] = fma(scales.minimum[quarter / 2], float4(total), dots.sums[r]);
        }
    }
}

// What a lane loads for one step.
template <int Codes, long Known, int Rows>
struct StepLoads {
    Block<Codes, 4, (Rows > 1 ? 8 : 16)> block;
    Weighted inputs[Rows];

    void fetch(thread const Dots<Known, Rows> &dots, const device uchar *tile, WeightLayout layout,
               int step, Place at) thread {
        const uint first = uint(step * STEP) + 8u * at.lane;
        block.fetch(tile, layout, min(int(first / BLOCK), last_block(dots.width)),
                    4 * int(at.lane % 4u));
        UNROLL for (int r = 0; r < Rows; ++r) {
            inputs[r].fetch(dots.x[r], dots.norm, dots.normed, int(first), dots.width);
        }
        issue_fetches();
    }
};

// Adds the steps `step`, `step + stride` and so on. `ahead` is a constant, which has each step
// fetched during the one before. That takes so many registers that it only pays where a core has
// too few SIMD groups to hide the wait.
template <int Codes, long Known, int Rows>
inline void add_dots(thread Dots<Known, Rows> &dots, const device uchar *tile,
                     constant WeightLayout &given, int step, int stride, bool ahead,
                     threadgroup const CodeTable &table, Place at) {
    const WeightLayout layout = known_layout<Codes, Known>(given);
    StepLoads<Codes, Known, Rows> next;
    if (ahead && step * STEP < dots.width)
        next.fetch(dots, tile, layout, step, at);
    ROLLED for (; step * STEP < dots.width; step += stride) {
        if (!ahead)
            next.fetch(dots, tile, layout, step, at);
        const StepLoads<Codes, Known, Rows> loads = next;
        if (ahead && (step + stride) * STEP < dots.width)
            next.fetch(dots, tile, layout, step + stride, at);
        const int count = is_dense(Codes) ? dots.width - step * STEP - 8 * int(at.lane) : 8;
        add_block(dots, loads.block, layout, loads.inputs, count, table);
    }
}

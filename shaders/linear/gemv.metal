// GEMV: linear and swiglu for one row of x or a few, in float32, with the norm folded in.
#include "dots.h"
#include "split_k.h"

// If `Early`, the residual arrives while the weights do.
template <int Set, long Known, bool Plain, int Rows, bool Early>
KERNEL void gemv(constant ProductParams &p, const device uchar *x, const device uchar *norm,
                 const device uchar *weight, const device uchar *up, const device int *ids,
                 const device uchar *bias, const device uchar *gate_bias,
                 const device uchar *up_bias, const device uchar *residual, device uchar *y,
                 threadgroup SplitMemory<Rows * TILE_ROWS> &memory, Place at) {
    const int expert = p.experts ? ids[at.group.x] : 0;
    fill_table<Set>(memory.table, at);
    if (p.experts && uint(expert) >= uint(p.experts))
        return;
    const SplitK split = split_of<1>(p, at);
    const int first_row = int(at.group.x) * Rows;

    Dots<Known, Rows> dots;
    const int first_source = p.experts ? int(at.group.x / uint(p.repeats)) : first_row;
    UNROLL for (int r = 0; r < Rows; ++r) {
        dots.x[r] = row_of<Known>(x, p.x, min(first_source + r, p.rows - 1));
    }
    dots.norm = row_of<Known>(norm, p.norm, 0);
    dots.normed = p.norm.present;
    dots.width = p.width;
    dots.clear();
    constant WeightPart &part = p.parts[split.part];
    const device uchar *tile =
        tile_of(p.gated && split.part ? up : weight, part, expert, split.tile);
    const Epilogue to = {bias, gate_bias, up_bias, residual, y, expert};
    Results<Plain, Rows, TILE_ROWS> results;
    if (Early)
        results.fetch(p, to, split, first_row, at);
    WITH_CODES(Set, part.layout.codes, add_dots,
               (dots, tile, part.layout, split.first_step, p.splits, memory.table, at));

    if (!Early)
        results.fetch(p, to, split, first_row, at);
    dots.reduce();
    UNROLL for (int r = 0; r < Rows; ++r) {
        const float squares = dots.normed ? simd_sum(dots.squares[r]) : 0.0f;
        if (at.lane < 4u)
            memory.sums[(at.simd * Rows + r) * 4u + at.lane] = dots.sums[r];
        if (at.lane == 0u)
            memory.squares[at.simd * Rows + r] = squares;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    results.finish(p, to, memory, split, at);
}

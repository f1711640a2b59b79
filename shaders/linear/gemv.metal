// GEMV: linear and swiglu for one row of x or a few, in float32, with the norm folded in.
#include "dots.h"
#include "split_k.h"

// If `Early`, the residual arrives while the weights do. `Ahead` is for add_dots, and needs an x
// without a norm. If `Shared`, the last of each row's experts is the shared one: it has no id, and
// its gate and up are parts 2 and 3.
template <int Set, long Known, bool Plain, int Rows, bool Early, bool Ahead, bool Shared>
KERNEL void gemv(constant ProductParams &p, const device uchar *x, const device uchar *norm,
                 const device uchar *weight, const device uchar *up, const device int *ids,
                 const device uchar *shared_gate, const device uchar *shared_up,
                 const device uchar *bias, const device uchar *gate_bias,
                 const device uchar *up_bias, const device uchar *residual, device uchar *y,
                 threadgroup SplitMemory<Rows * TILE_ROWS> &memory, Place at) {
    const int first_row = int(at.group.x) * Rows;
    const int first_source = p.experts ? int(at.group.x / uint(p.repeats)) : first_row;
    const bool shared = Shared && first_row + 1 == (first_source + 1) * p.repeats;
    const int expert = p.experts && !shared ? ids[first_row - (Shared ? first_source : 0)] : 0;
    fill_table<Set>(memory.table, at);
    if (p.experts && uint(expert) >= uint(p.experts))
        return;
    const SplitK split = split_of<1>(p, at);

    Dots<Known, Rows> dots;
    UNROLL for (int r = 0; r < Rows; ++r) {
        dots.x[r] = row_of<Known>(x, p.x, min(first_source + r, p.rows - 1));
    }
    dots.norm = row_of<Known>(norm, p.norm, 0);
    dots.normed = !Ahead && p.norm.present;
    dots.width = p.width;
    dots.clear();
    constant WeightPart &part = p.parts[split.part + 2 * int(shared)];
    if (p.gated && split.part)
        weight = shared ? shared_up : up;
    else if (shared)
        weight = shared_gate;
    const device uchar *tile = tile_of(weight, part, expert, split.tile);
    const Epilogue to = {bias, gate_bias, up_bias, residual, y, expert};
    Results<Plain, Rows, TILE_ROWS> results;
    if (Early)
        results.fetch(p, to, split, first_row, at);
    WITH_CODES(Set, part.layout.codes, add_dots,
               (dots, tile, part.layout, split.first_step, p.splits, Ahead, memory.table, at));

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

// GEMM: linear and swiglu on the matrix units. One dispatch norms x and lays it out as bands of
// bfloat16, which keeps float32's range. In the next, weights go from their packed blocks to the
// units through registers alone.
//
// The order of a sum's terms is free. So column k of a left factor is block k of a step, and each
// of the two cells of a lane's fragment is a whole block of two rows, whose scales no other lane
// needs.
#include "direct.h"

struct BandMemory {
    float squares[MOST_SIMDS];
};

// The grid is [rows, padded to whole groups of the product; K in pieces of eight a thread].
// `Floats` says that x and norm are float32, and that 8 divides K.
template <bool Floats>
KERNEL void make_bands(constant BandParams &p, const device uchar *x, const device uchar *norm,
                       const device int *sources, device uint4 *bands,
                       threadgroup BandMemory &memory, Place at) {
    const int row = int(at.group.x), piece = int(at.group.y * at.threads + at.index);
    if (p.indexed && sources[row - row % (p.bands * BAND)] < 0)
        return; // the group has no expert
    const int source = p.indexed ? sources[row] : row < p.rows ? row : -1;
    const int width = source < 0 ? 0 : p.width;
    const Row from = row_of<Floats>(x, p.x, p.gathers ? max(source, 0) : row);
    const Row weight = row_of<Floats>(norm, p.norm, 0);
    device uint4 *to = bands + cell_of_piece(row, piece, p.bands, p.width);
    Weighted own;
    own.fetch(from, weight, p.norm.present, 8 * piece, width);

    float values[8], squares = 0.0f, factor = 1.0f;
    if (p.norm.present && source >= 0) {
        const int apart = 8 * int(at.threads);
        ROLLED for (int first = 8 * int(at.index); first < width; first += 3 * apart) {
            Eight eights[3];
            UNROLL for (int j = 0; j < 3; ++j) {
                eights[j].fetch(first + j * apart < width, from, first + j * apart);
            }
            issue_fetches();
            UNROLL for (int j = 0; j < 3; ++j) {
                eights[j].widen(from.dtype, Floats ? 8 : width - first - j * apart, values);
                UNROLL for (int i = 0; i < 8; ++i) squares = fma(values[i], values[i], squares);
            }
        }
        squares = simd_sum(squares);
        if (at.lane == 0u)
            memory.squares[at.simd] = squares;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        squares = simd_sum(at.lane < at.threads / 32u ? memory.squares[at.lane] : 0.0f);
        factor = norm_factor(squares, width, p.eps);
    }
    own.widen(from, weight, p.norm.present, Floats ? 8 : width - 8 * piece, squares, values);

    uint4 pairs;
    UNROLL for (int i = 0; i < 4; ++i) {
        pairs[i] = rounded_pair(bf16(), values[2 * i] * factor, values[2 * i + 1] * factor);
    }
    if (piece / 32 * STEP < p.width)
        *to = pairs;
}

// `Span` tiles by `Bands` bands. A factor's row m and the one eight below are rows 2m and 2m + 1.
template <long Known, int Span, int Bands, int Finish>
struct Patch {
    const device uchar *tiles[Span];
    const device uint4 *bands;
    float4 sums[Span][Bands];
};

template <int Codes, int Most>
inline Fragments::Left left_factor(thread const Block<Codes, 2, Most> *blocks,
                                   thread const Scales *scales, int quarter,
                                   threadgroup const CodeTable &table) {
#ifdef __CUDACC_RTC__
    // Pairs of bfloat16 take a third fewer instructions. Measuring codes from their centre keeps
    // the rounding of the scale and the minimum as small as that of a weight. Codes of more bits
    // are chosen for their accuracy, and keep float32.
    if (has_minimum(Codes) && code_bits(Codes) <= 4) {
        constexpr uint range = 1u << code_bits(Codes) % 8;
        Fragments::Left x;
        UNROLL for (int i = 0; i < 4; ++i) {
            const float4 scale =
                scales[i / 2].scale[quarter / 2] * (Codes == CODES_ODD ? 2.0f : 1.0f);
            const float4 middle = fma(scale, float4(range / 2), scales[i / 2].minimum[quarter / 2]);
            const uint4 codes =
                blocks[i / 2].bytes(2 * quarter + i % 2) & 0x01010101u * (range - 1u);
            Fragments::put_codes(x, i / 2, i % 2, codes, range / 2, scale, middle);
        }
        return x;
    }
#endif
    float4 weights[2][8];
    UNROLL for (int cell = 0; cell < 2; ++cell) {
        blocks[cell].unpack(quarter, table, weights[cell]);
        UNROLL for (int i = 0; i < 8; ++i) {
            const float4 scale = scales[cell].scale[quarter / 2] * code_factor(Codes, i);
            if (!is_dense(Codes))
                weights[cell][i] = fma(weights[cell][i], scale, scales[cell].minimum[quarter / 2]);
        }
    }
    return Fragments::left(weights[0], weights[1]);
}

// A step's right factors, by quarter and then band. If `Ahead`, they are fetched `HELD` at a time.
template <int Bands, bool Ahead>
struct RightFactors {
    enum { HELD = Bands < 3 ? 4 : Bands < 8 ? Bands : Bands / 2 };

    const device uint4 *from[2];
    uint4 held[HELD][2];

    void fetch(int first) thread {
        UNROLL for (int i = 0; i < 2 * HELD; ++i) {
            if (Ahead && first + i / 2 < 4 * Bands)
                held[i / 2][i % 2] = fetch_bytes<16>(from[i % 2] + (first + i / 2) * BAND_CELLS);
        }
        issue_fetches();
    }

    uint4 get(int i, int cell) const thread {
        return Ahead ? held[i % HELD][cell] : fetch_bytes<16>(from[cell] + i * BAND_CELLS);
    }
};

// Adds the steps `step`, `step + stride` and so on.
template <int Codes, long Known, int Span, int Bands, int Finish>
inline void add_steps(thread Patch<Known, Span, Bands, Finish> &patch, Fragments fragments,
                      constant WeightLayout &given, int width, int step, int stride,
                      threadgroup const CodeTable &table) {
    // In two forms, those registers are better spent on more SIMD groups.
    constexpr bool spare =
        Codes == CODES_4 ? Bands == 4 && Span == 2 && Finish == THROUGH_MEMORY : Bands == 1;
    constexpr bool ahead = Fragments::ROOMY != 0 && !spare;
    typedef RightFactors<Bands, ahead> Right;
    const WeightLayout layout = known_layout<Codes, Known>(given);
    ROLLED for (; step * STEP < width; step += stride) {
        Block<Codes, 2, (Fragments::ROOMY != 0 && Bands <= 2 ? 16 : 8)> blocks[Span][2];
        Right right;
        UNROLL for (int cell = 0; cell < 2; ++cell) {
            const int block =
                min(step * (STEP / BLOCK) + fragments.column(cell), last_block(width));
            UNROLL for (int t = 0; t < Span; ++t) {
                blocks[t][cell].fetch(patch.tiles[t], layout, block, 2 * fragments.row(cell));
            }
            right.from[cell] = patch.bands + step * (4 * Bands * BAND_CELLS) +
                               band_cell(fragments.right_row(cell), fragments.right_column(cell));
        }
        right.fetch(0);

        Scales scales[Span][2];
        UNROLL for (int i = 0; i < 2 * Span; ++i) {
            scales[i / 2][i % 2] = blocks[i / 2][i % 2].scales(layout);
        }
        UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
            if (ahead && quarter > 0 && quarter * Bands % Right::HELD == 0)
                right.fetch(quarter * Bands);
            Fragments::Left left[Span];
            UNROLL for (int t = 0; t < Span; ++t) {
                left[t] = left_factor(blocks[t], scales[t], quarter, table);
            }
            UNROLL for (int band = 0; band < Bands; ++band) {
                const int index = quarter * Bands + band;
                if (ahead && band > 0 && index % Right::HELD == 0)
                    right.fetch(index);
                const uint4 first = right.get(index, 0), second = right.get(index, 1);
                UNROLL for (int t = 0; t < Span; ++t) {
                    Fragments::multiply_add(patch.sums[t][band], left[t], first, second);
                }
            }
        }
    }
}

template <int Set, long Known, bool Plain, int Span, int Bands, int Finish>
KERNEL void gemm(constant ProductParams &p, const device uint4 *bands, const device uchar *weight,
                 const device uchar *up, const device int *ids, const device uchar *bias,
                 const device uchar *gate_bias, const device uchar *up_bias,
                 const device uchar *residual, device uchar *y,
                 threadgroup SplitMemory<BAND * Span * TILE_ROWS> &memory, Place at) {
    constexpr int columns = Span * TILE_ROWS;
    constexpr bool paired = Finish == DIRECT_GATED;
    const int expert = p.experts ? ids[at.group.x] : 0;
    if (expert < 0)
        return;
    fill_table<Set>(memory.table, at);
    Fragments fragments;
    fragments.start(memory.probe, at);
    const SplitK split = split_of<(paired ? 1 : Span)>(p, at);

    constant WeightPart &part = p.parts[split.part];
    Patch<Known, Span, Bands, Finish> patch;
    patch.bands = bands + bands_start(int(at.group.x), Bands, p.width);
    UNROLL for (int t = 0; t < Span; ++t) {
        const bool of_up = paired ? t > 0 : p.gated && split.part;
        patch.tiles[t] = tile_of(of_up ? up : weight, p.parts[paired ? t : split.part], expert,
                                 min(split.tile + (paired ? 0 : t), part.tiles - 1));
        UNROLL for (int band = 0; band < Bands; ++band) patch.sums[t][band] = float4(0.0f);
    }
    WITH_CODES(Set, part.layout.codes, add_steps,
               (patch, fragments, part.layout, p.width, split.first_step, p.splits, memory.table));

    const int first_row = int(at.group.x) * Bands * BAND;
    if (Finish != THROUGH_MEMORY)
        return store_directly<paired, Plain, Span, Bands>(p, patch.sums, fragments, split,
                                                          first_row, (const device float *)residual,
                                                          (device float *)y);
    const Epilogue to = {bias, gate_bias, up_bias, residual, y, expert};
    threadgroup float *own = (threadgroup float *)memory.sums + at.simd * (BAND * columns);
    Results<Plain, BAND, columns> next;
    next.fetch(p, to, split, first_row, at);
    ROLLED for (int band = 0; band < Bands && first_row + band * BAND < p.rows; ++band) {
        const Results<Plain, BAND, columns> results = next;
        if (band + 1 < Bands)
            next.fetch(p, to, split, first_row + (band + 1) * BAND, at);
        if (band > 0)
            threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL for (int t = 0; t < Span; ++t) {
            UNROLL for (int i = 0; i < 4; ++i) {
                const int column = t * TILE_ROWS + 2 * fragments.row(i % 2) + i / 2;
                own[fragments.column(i % 2) * columns + column] = patch.sums[t][0][i];
            }
            // Registers cannot be indexed at run time, so the next band moves to the front.
            UNROLL for (int i = 1; i < Bands; ++i) patch.sums[t][i - 1] = patch.sums[t][i];
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        results.finish(p, to, memory, split, at);
    }
}

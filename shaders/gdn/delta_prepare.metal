// The part of the chunked delta rule that does not depend on the state: see delta_chunks.h.
// A threadgroup of four SIMD groups takes one chunk of one key head, and its value heads.
#include "delta_chunks.h"

#define GRAM_STRIDE (CHUNK + 4)

template <typename Factor, int Width>
struct PrepareMemory {
    uint4 panel[2 * CHUNK * (ChunkShape<Factor, Width>::row_units + 1)];
    float4 gram[2 * CHUNK * GRAM_STRIDE / 4]; // the lower tiles of K K^T, then of Q K^T
    float q_squares[CHUNK];
    TileProbe probe;
};

// Four elements of a row, or zeros from the `count`th on.
inline float4 load_four(const device uchar *base, constant Operand &layout, long index, int count) {
    if (layout.aligned && count >= 4) {
        if (layout.dtype == FLOAT32)
            return load4((const device float *)base + index);
        if (layout.dtype == FLOAT16)
            return load4((const device half *)base + index);
        return load4((const device bf16 *)base + index);
    }
    float4 x = float4(0.0f);
    ROLLED for (int i = min(count, 4) - 1; i >= 0; --i) {
        x = float4(load_any(base, layout.dtype, index + i), x.x, x.y, x.z);
    }
    return x;
}

// Sixteen bytes of matrix operands, whose type the first argument chooses.
inline uint4 packed_as(float, const thread float4 *x) {
    return as_type<uint4>(x[0]);
}
template <typename T>
inline uint4 packed_as(T kind, const thread float4 *x) {
    return uint4(rounded_pair(kind, x[0].x, x[0].y), rounded_pair(kind, x[0].z, x[0].w),
                 rounded_pair(kind, x[1].x, x[1].y), rounded_pair(kind, x[1].z, x[1].w));
}

// The rows of one chunk of one key head.
struct KeyRows {
    int row, first, tokens, head;
};

// What brings a row into float16's range: 1, unless it comes from the layer's convolution. Such a
// row is normalised later, so its length does not matter. The lanes of a row call this together.
template <int Lanes>
inline float shrinking(const device uchar *source, constant Operand &from, long start, int count,
                       int unit) {
    float size = 0.0f;
    ROLLED for (int column = 4 * unit; column < count; column += 4 * Lanes) {
        const float4 four = abs(load_four(source, from, start + column, count - column));
        size = max(size, max(max(four.x, four.y), max(four.z, four.w)));
    }
    UNROLL for (int other = 1; other < Lanes; other *= 2) {
        size = max(size, simd_shuffle_xor(size, ushort(other)));
    }
    return size > 65504.0f ? 16384.0f * inverse_of(divisor_of(size)) : 1.0f;
}

// Converts a panel's rows of k or q, into both threadgroup memory and the copy for delta_scan.
template <typename Factor, int Width>
inline void convert_rows(threadgroup uint4 *panel, device Factor *copy, constant Operand &to,
                         const device uchar *source, constant Operand &from, KeyRows rows,
                         int first_column, int key_dim, uint index) {
    typedef ChunkShape<Factor, Width> Shape;
    const int unit = int(index % Shape::row_units);
    const int column = first_column + unit * Shape::per_unit;
    ROLLED for (int i = int(index / Shape::row_units); i < CHUNK; i += Shape::rows_at_once) {
        const long start = place_of(from, rows.row, rows.first + i, rows.head);
        const int count = i < rows.tokens ? key_dim : 0;
        const float shrink = has_divisors(Factor(0))
                                 ? shrinking<Shape::row_units>(source, from, start, count, unit)
                                 : 1.0f;
        uint4 bits = uint4(0u);
        if (column < count) {
            float4 fours[2];
            UNROLL for (int n = 0; n < Shape::per_unit; n += 4) {
                fours[n / 4] =
                    load_four(source, from, start + column + n, count - column - n) * shrink;
            }
            bits = packed_as(Factor(0), fours);
            *(device uint4 *)(copy + place_of(to, rows.row, rows.first + i, rows.head) + column) =
                bits;
        }
        panel[i * (Shape::row_units + 1) + unit] = bits;
    }
}

inline float from_lane(float x, int lane) {
    return simd_shuffle(x, ushort(lane));
}

// One token's scalars, held by its lane. A token past the end has fade 1 and beta 0.
struct TokenGates {
    float fade; // exp(g)
    float beta;
    float k_scale, q_scale;
    float k_length, q_length; // once scaled
};

// Stores an entry of a mix, and for 16-bit factors what rounding took from it.
inline void store_parts(device float *first, device float *, float x) {
    *first = x;
}
template <typename T>
inline void store_parts(device T *first, device T *second, float x) {
    const uint both = rounded_pair(T(0), x, x - nearest(T(0), x));
    *first = as_type<T>(ushort(both));
    *second = as_type<T>(ushort(both >> 16));
}

template <typename Factor>
inline void store_solve(device Factor *solve, int i, int j, float x) {
    if (i >= TILE || j < TILE)
        store_parts(solve + i * CHUNK + j, solve + (CHUNK + i) * CHUNK + j, x);
}

// Lane j finds column j of `solve` by forward substitution, which is stable where a power series
// is not. Decays are running products: differences of a running sum of g would lose everything
// after one large g, and make NaN of an infinite one.
template <typename Factor>
inline void write_solve(device Factor *solve, device float *scalars, const threadgroup float4 *gram,
                        TokenGates token, int lane) {
    float column[CHUNK], size = 0.0f;
    float faded[CHUNK]; // the entries so far, each times its k_scale and decayed to the current row
    UNROLL for (int i = 0; i < CHUNK; ++i) {
        const float fade = from_lane(token.fade, i);
        float recalled[2] = {0.0f, 0.0f};
        UNROLL for (int m = 0; m < CHUNK; m += 4) {
            if (m < i) {
                const float4 four = gram[(i * GRAM_STRIDE + m) / 4];
                const float products[4] = {four.x, four.y, four.z, four.w};
                UNROLL for (int n = 0; n < 4; ++n) {
                    if (m + n < i) {
                        faded[m + n] *= fade;
                        recalled[n & 1] = fma(products[n], faded[m + n], recalled[n & 1]);
                    }
                }
            }
        }
        const float k_scale = from_lane(token.k_scale, i);
        const float rest = -k_scale * (recalled[0] + recalled[1]);
        column[i] = from_lane(token.beta, i) * (i == lane ? 1.0f : rest);
        faded[i] = k_scale * column[i];
        size = max(size, finite_size(column[i]));
        if (!has_divisors(Factor(0)))
            store_solve(solve, i, lane, column[i]);
    }
    const float divisor = has_divisors(Factor(0)) ? divisor_of(simd_max(size)) : 1.0f;
    UNROLL for (int i = 0; i < CHUNK && has_divisors(Factor(0)); ++i) {
        store_solve(solve, i, lane, column[i] * inverse_of(divisor));
    }
    if (lane >= SOLVE_DIVISOR)
        scalars[lane] = divisor;
}

template <typename Factor>
inline void write_attend(device Factor *attend, device float *vectors,
                         const threadgroup float *gram, TokenGates token, int lane) {
    const threadgroup float *products = gram + CHUNK * GRAM_STRIDE;
    const float divisor =
        has_divisors(Factor(0))
            ? divisor_of(largest_of_lanes(token.q_length) * largest_of_lanes(token.k_length))
            : 1.0f;
    const float k_scale = token.k_scale * inverse_of(divisor);
    float from_start = 1.0f, decay = 1.0f, overlap = 0.0f;
    ROLLED for (int first = 0; first < CHUNK; first += 8) {
        UNROLL for (int step = 0; step < 8; ++step) {
            const int i = first + step;
            const float fade = from_lane(token.fade, i);
            const float q_scale = from_lane(token.q_scale, i);
            from_start *= i <= lane ? fade : 1.0f;
            decay *= i > lane ? fade : 1.0f;
            const float weight =
                i >= lane ? products[i * GRAM_STRIDE + lane] * q_scale * k_scale * decay : 0.0f;
            const int second =
                second_part_at(i / TILE, lane / TILE, CHUNK) + i % TILE * CHUNK + lane % TILE;
            if (i >= TILE || lane < TILE)
                store_parts(attend + i * CHUNK + lane, attend + second, weight);
            const float recall = gram[i * GRAM_STRIDE + lane] * from_lane(token.k_scale, i) * decay;
            overlap = sizeof(Factor) == 2 && i > lane ? fma(recall, recall, overlap) : overlap;
        }
    }
    // Each unit of overlap is one later key that reads back the whole of this token's delta.
    const float strength = token.beta * token.k_scale;
    overlap *= strength * strength;
    const bool alike = simd_any(overlap > 3.0f && isfinite(overlap));
    // delta_scan finds a beta that is not finite through this.
    vectors[READ_K * CHUNK + lane] = fma(0.0f, token.beta, from_start * token.k_scale);
    vectors[READ_Q * CHUNK + lane] = from_start * token.q_scale;
    // A key of zeros has by far the largest k_scale, and adds nothing.
    const bool scaled = has_divisors(Factor(0));
    const float to_end = scaled && token.k_length == 0.0f ? 0.0f : decay * token.k_scale;
    const float end_divisor = scaled ? divisor_of(largest_of_lanes(to_end)) : 1.0f;
    vectors[TO_END * CHUNK + lane] = to_end * inverse_of(end_divisor);
    if (lane < SOLVE_DIVISOR) {
        vectors[SCALARS * CHUNK + lane] = lane == CARRY            ? from_start * decay
                                          : lane == ALIKE          ? float(alike)
                                          : lane == ATTEND_DIVISOR ? divisor
                                                                   : end_divisor;
    }
}

// A SIMD group's two tiles of dot products. Three groups each take a lower tile of K K^T and of
// Q K^T, and the fourth takes the diagonal of Q Q^T.
template <typename Factor, int Width, bool Matrix>
struct GramShare {
    Tiles<Factor, Matrix> tiles;
    Tile sums[2];
    int down, across;
    bool squares;

    void start(threadgroup TileProbe &probe, Place at) thread {
        tiles.start(probe, at);
        sums[0] = sums[1] = zero_tile();
        down = at.simd > 0u ? TILE : 0;
        across = at.simd > 1u ? TILE : 0;
        squares = at.simd == 3u;
    }
    void add_panel(const threadgroup Factor *panel) thread {
        const int stride = ChunkShape<Factor, Width>::panel_stride;
        const int left[2] = {squares ? CHUNK : down, CHUNK + down};
        const int right[2] = {squares ? CHUNK : across, squares ? CHUNK + TILE : across};
        UNROLL for (int k = 0; k < ChunkShape<Factor, Width>::panel_width; k += TILE) {
            UNROLL for (int n = 0; n < 2; ++n) {
                tiles.multiply_add(sums[n], tiles.left(panel + left[n] * stride + k, stride),
                                   tiles.right_transposed(panel + right[n] * stride + k, stride));
            }
        }
    }
    void finish(threadgroup float *gram, threadgroup float *q_squares) const thread {
        UNROLL for (int n = 0; n < 2; ++n) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const int row = tiles.row(i), column = tiles.column(i);
                if (!squares)
                    gram[(n * CHUNK + down + row) * GRAM_STRIDE + across + column] = sums[n].e[i];
                else if (row == column)
                    q_squares[n * TILE + row] = sums[n].e[i];
            }
        }
    }
};

template <typename Factor, int Width, bool Matrix>
KERNEL void delta_prepare(constant DeltaChunkParams &p, const device uchar *q,
                          const device uchar *k, const device uchar *g, const device uchar *beta,
                          const device int *offsets, const device int *lengths,
                          const device int *slots, const device int *fresh, const device int *keep,
                          device Factor *q_copy, device Factor *k_copy, device Factor *mixes,
                          device float *vectors, threadgroup PrepareMemory<Factor, Width> &memory,
                          Place at) {
    typedef ChunkShape<Factor, Width> Shape;
    constant DeltaRuleParams &rule = p.rule;
    const int record = int(at.group.x), lane = int(at.lane);

    const int owner = record_owner(p, offsets, record, lane);
    if (owner < 0)
        return;
    const Sequence sequence =
        sequence_at(rule.batch, offsets, lengths, slots, fresh, keep, owner, lane);
    const Chunks chunks = chunks_of(rule, sequence);
    const int chunk = record - first_record(p, owner, sequence.start);
    if (sequence.length < rule.chunked_from || chunk >= chunks.count)
        return;
    const KeyRows rows = {sequence.row, sequence.start + chunks.start(chunk), chunks.size(chunk),
                          int(at.group.y)};

    GramShare<Factor, Width, Matrix> share;
    share.start(memory.probe, at);
    ROLLED for (int column = 0; column < Width; column += Shape::panel_width) {
        if (p.converts) {
            convert_rows<Factor, Width>(memory.panel, k_copy, p.keys, k, rule.k, rows, column,
                                        rule.key_dim, at.index);
            convert_rows<Factor, Width>(memory.panel + CHUNK * (Shape::row_units + 1), q_copy,
                                        p.queries, q, rule.q, rows, column, rule.key_dim, at.index);
        } else {
            PanelShare<Factor, Width> panel;
            panel.fetch(
                p, (const device Factor *)k + place_of(p.keys, rows.row, rows.first, rows.head),
                (const device Factor *)q + place_of(p.queries, rows.row, rows.first, rows.head),
                column, rows.tokens, at.index, false);
            panel.deliver(memory.panel, at.index);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        share.add_panel((const threadgroup Factor *)memory.panel);
        if (column + Shape::panel_width >= Width)
            share.finish((threadgroup float *)memory.gram, memory.q_squares);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    const threadgroup float *gram = (const threadgroup float *)memory.gram;
    const float k_square = gram[lane * GRAM_STRIDE + lane], q_square = memory.q_squares[lane];
    const float k_scale = rule.qk_l2norm ? rsqrt(k_square + 1e-6f) : 1.0f;
    const float q_scale = rule.scale * (rule.qk_l2norm ? rsqrt(q_square + 1e-6f) : 1.0f);
    TokenGates token = {
        1.0f, 0.0f, k_scale, q_scale, k_scale * sqrt(k_square), q_scale * sqrt(q_square)};
    // Each value head makes two jobs for a SIMD group. The long ones come first.
    const int heads = rule.value_heads / rule.key_heads;
    ROLLED for (int job = int(at.simd); job < 2 * heads; job += CHUNK_THREADS / 32) {
        const int member = job < heads ? job : job - heads;
        const int head =
            rule.tiled ? member * rule.key_heads + rows.head : rows.head * heads + member;
        if (lane < rows.tokens) {
            const int position = rows.first + lane;
            const float log_decay =
                load_any(g, rule.g.dtype, place_of(rule.g, rows.row, position, head));
            token.beta =
                load_any(beta, rule.beta.dtype, place_of(rule.beta, rows.row, position, head));
            token.fade = exp(log_decay);
        }
        const long entry = long(record) * rule.value_heads + head;
        device Factor *mix = mixes + entry * (Shape::mix_rows * CHUNK);
        device float *own = vectors + entry * (CHUNK_VECTORS * CHUNK);
        if (job < heads)
            write_solve(mix + CHUNK * CHUNK, own + SCALARS * CHUNK, memory.gram, token, lane);
        else
            write_attend(mix, own, gram, token, lane);
    }
}

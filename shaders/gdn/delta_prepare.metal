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

// The rows of one chunk of one key head.
struct KeyRows {
    int row, first, tokens, head;
};

// Converts a panel's rows of k or q, into both threadgroup memory and the copy for delta_scan.
template <typename Factor, int Width>
inline void convert_rows(threadgroup uint4 *panel, device Factor *copy, constant Operand &to,
                         const device uchar *source, constant Operand &from, KeyRows rows,
                         int first_column, int key_dim, uint index) {
    typedef ChunkShape<Factor, Width> Shape;
    const int unit = int(index % Shape::row_units);
    const int column = first_column + unit * Shape::per_unit;
    ROLLED for (int i = int(index / Shape::row_units); i < CHUNK; i += Shape::rows_at_once) {
        uint4 bits = uint4(0u);
        if (i < rows.tokens && column < key_dim) {
            const long place = place_of(from, rows.row, rows.first + i, rows.head) + column;
            const float4 a = load_four(source, from, place, key_dim - column);
            bits = as_type<uint4>(a);
            if (sizeof(Factor) == 2) {
                const float4 b = load_four(source, from, place + 4, key_dim - column - 4);
                bits = uint4(rounded_pair(bf16(0), a.x, a.y), rounded_pair(bf16(0), a.z, a.w),
                             rounded_pair(bf16(0), b.x, b.y), rounded_pair(bf16(0), b.z, b.w));
            }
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
};

inline void store_parts(device float *at, float x) {
    *at = x;
}
inline void store_parts(device bf16 *at, float x) {
    const uint leading = as_type<uint>(x) & 0xffff0000u;
    at[0] = bf16(leading >> 16);
    at[CHUNK * CHUNK] = bf16(as_type<uint>(x - as_type<float>(leading)) >> 16);
}

inline void store_attend(device float *mix, int i, int j, float x) {
    mix[i * CHUNK + j] = x;
}
inline void store_attend(device bf16 *mix, int i, int j, float x) {
    const uint leading = rounded_pair(bf16(0), 0.0f, x);
    mix[i * CHUNK + j] = bf16(leading >> 16);
    mix[second_part_at(i / TILE, j / TILE, CHUNK) + i % TILE * CHUNK + j % TILE] =
        bf16(as_type<uint>(x - as_type<float>(leading)) >> 16);
}

// Lane j finds column j of `solve` by forward substitution, which is stable where a power series
// is not. Decays are running products: differences of a running sum of g would lose everything
// after one large g, and make NaN of an infinite one.
template <typename Factor>
inline void write_solve(device Factor *solve, const threadgroup float4 *gram, TokenGates token,
                        int lane) {
    const float strength = token.beta * token.k_scale;
    float faded[CHUNK]; // the entries so far, each decayed to the current row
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
        const float rest = -from_lane(token.k_scale, i) * (recalled[0] + recalled[1]);
        faded[i] = from_lane(strength, i) * (i == lane ? 1.0f : rest);
        if (i >= TILE || lane < TILE)
            store_parts(solve + i * CHUNK + lane, faded[i]);
    }
}

template <typename Factor>
inline void write_attend(device Factor *attend, device float *vectors,
                         const threadgroup float *gram, TokenGates token, int lane) {
    const threadgroup float *products = gram + CHUNK * GRAM_STRIDE;
    float from_start = 1.0f, decay = 1.0f, overlap = 0.0f;
    ROLLED for (int first = 0; first < CHUNK; first += 8) {
        UNROLL for (int step = 0; step < 8; ++step) {
            const int i = first + step;
            const float fade = from_lane(token.fade, i);
            const float q_scale = from_lane(token.q_scale, i);
            from_start *= i <= lane ? fade : 1.0f;
            decay *= i > lane ? fade : 1.0f;
            const float weight =
                i >= lane ? products[i * GRAM_STRIDE + lane] * q_scale * decay : 0.0f;
            if (i >= TILE || lane < TILE)
                store_attend(attend, i, lane, weight);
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
    vectors[TO_END * CHUNK + lane] = decay;
    vectors[CARRY * CHUNK + lane] = lane == 0 ? from_start * decay : float(alike);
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
    TokenGates token = {1.0f, 0.0f, 1.0f, rule.scale};
    if (rule.qk_l2norm) {
        token.k_scale = rsqrt(gram[lane * GRAM_STRIDE + lane] + 1e-6f);
        token.q_scale *= rsqrt(memory.q_squares[lane] + 1e-6f);
    }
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
        if (job < heads)
            write_solve(mix + CHUNK * CHUNK, memory.gram, token, lane);
        else
            write_attend(mix, vectors + entry * (CHUNK_VECTORS * CHUNK), gram, token, lane);
    }
}

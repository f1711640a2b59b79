// The part of the chunked delta rule that does not depend on the state: see delta_chunks.h.
// A threadgroup of four SIMD groups takes one chunk of one key head, and its value heads.
#include "delta_chunks.h"

#define PREPARE_THREADS 128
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

// A unit of matrix operands, padded with zeros from the `count`th on.
template <typename Factor>
inline uint4 load_unit(const device uchar *base, constant Operand &layout, long index, int count) {
    const int size = int(sizeof(Factor));
    if (layout.dtype == (size == 4 ? FLOAT32 : BFLOAT16) && layout.aligned && count >= 16 / size)
        return *(const device uint4 *)(base + index * size);
    const float4 a = load_four(base, layout, index, count);
    if (size == 4)
        return as_type<uint4>(a);
    const float4 b = load_four(base, layout, index + 4, count - 4);
    return uint4(rounded_pair(bf16(0), a.x, a.y), rounded_pair(bf16(0), a.z, a.w),
                 rounded_pair(bf16(0), b.x, b.y), rounded_pair(bf16(0), b.z, b.w));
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
        store_parts(solve + i * CHUNK + lane, faded[i]);
    }
}

template <typename Factor>
inline void write_attend(device Factor *attend, device float *vectors,
                         const threadgroup float *products, TokenGates token, int lane) {
    float from_start = 1.0f, decay = 1.0f;
    UNROLL for (int i = 0; i < CHUNK; ++i) {
        const float fade = from_lane(token.fade, i);
        const float q_scale = from_lane(token.q_scale, i);
        from_start *= i <= lane ? fade : 1.0f;
        decay *= i > lane ? fade : 1.0f;
        const float weight = i >= lane ? products[i * GRAM_STRIDE + lane] * q_scale * decay : 0.0f;
        store(attend + i * CHUNK + lane, weight);
    }
    vectors[READ_K * CHUNK + lane] = from_start * token.k_scale;
    vectors[READ_Q * CHUNK + lane] = from_start * token.q_scale;
    vectors[TO_END * CHUNK + lane] = decay;
    vectors[CARRY * CHUNK + lane] = from_start * decay;
}

template <typename Factor, int Width, bool Matrix>
KERNEL void delta_prepare(constant DeltaChunkParams &p, const device uchar *q,
                          const device uchar *k, const device uchar *g, const device uchar *beta,
                          const device int *offsets, const device int *lengths,
                          const device int *slots, const device int *fresh, const device int *keep,
                          device uint4 *panels, device Factor *mixes, device float *vectors,
                          threadgroup PrepareMemory<Factor, Width> &memory, Place at) {
    typedef ChunkShape<Factor, Width> Shape;
    constant DeltaRuleParams &rule = p.rule;
    const int record = int(at.group.x), key_head = int(at.group.y);
    const int index = int(at.index), lane = int(at.lane), simd = int(at.simd);

    const int owner = record_owner(p, offsets, record, lane);
    if (owner < 0)
        return;
    const Sequence sequence =
        sequence_at(rule.batch, offsets, lengths, slots, fresh, keep, owner, lane);
    const Chunks chunks = chunks_of(rule, sequence);
    const int chunk = record - first_record(p, owner, sequence.start);
    if (sequence.length < rule.chunked_from || chunk >= chunks.count)
        return;
    const int first = sequence.start + chunks.start(chunk), size = chunks.size(chunk);

    Tiles<Factor, Matrix> tiles;
    tiles.start(memory.probe, at);

    // Three SIMD groups take a lower tile of K K^T and of Q K^T; the fourth, the diagonal of Q Q^T.
    const bool squares = simd == 3;
    const int down = simd > 0 ? TILE : 0, across = simd > 1 ? TILE : 0;
    const int left_rows[2] = {squares ? CHUNK : down, CHUNK + down};
    const int right_rows[2] = {squares ? CHUNK : across, squares ? CHUNK + TILE : across};
    const threadgroup Factor *panel = (const threadgroup Factor *)memory.panel;
    Tile sums[2] = {zero_tile(), zero_tile()};

    const int units = Shape::panel_units / PREPARE_THREADS;
    const int rows_at_once = PREPARE_THREADS / Shape::row_units;
    const int own_row = index / Shape::row_units, own_unit = index % Shape::row_units;
    panels += (long(record) * rule.key_heads + key_head) * (Shape::panels * Shape::panel_units);
    ROLLED for (int part = 0; part < Shape::panels; ++part) {
        const int column = part * Shape::panel_width + own_unit * Shape::per_unit;
        uint4 loaded[units];
        UNROLL for (int i = 0; i < units; ++i) {
            const bool is_key = i < units / 2;
            constant Operand &layout = is_key ? rule.k : rule.q;
            const int row = (i * rows_at_once) % CHUNK + own_row;
            const long source = sequence.row * layout.stride[0] + (first + row) * layout.stride[1] +
                                key_head * layout.stride[2] + column;
            const int count = row < size ? rule.key_dim - column : 0;
            loaded[i] = load_unit<Factor>(is_key ? k : q, layout, source, count);
        }
        if (part > 0)
            threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL for (int i = 0; i < units; ++i) {
            const int row = i * rows_at_once + own_row;
            memory.panel[row * (Shape::row_units + 1) + own_unit] = loaded[i];
            panels[part * Shape::panel_units + i * PREPARE_THREADS + index] = loaded[i];
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        ROLLED for (int step = 0; step < Shape::panel_width; step += TILE) {
            UNROLL for (int n = 0; n < 2; ++n) {
                const int stride = Shape::panel_stride;
                tiles.multiply_add(
                    sums[n], tiles.left(panel + left_rows[n] * stride + step, stride),
                    tiles.right_transposed(panel + right_rows[n] * stride + step, stride));
            }
        }
    }

    threadgroup float *gram = (threadgroup float *)memory.gram;
    UNROLL for (int n = 0; n < 2; ++n) {
        UNROLL for (int i = 0; i < 8; ++i) {
            const int row = tiles.row(i), column = tiles.column(i);
            if (!squares)
                gram[(n * CHUNK + down + row) * GRAM_STRIDE + across + column] = sums[n].e[i];
            else if (row == column)
                memory.q_squares[n * TILE + row] = sums[n].e[i];
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    TokenGates token = {1.0f, 0.0f, 1.0f, rule.scale};
    if (rule.qk_l2norm) {
        token.k_scale = rsqrt(gram[lane * GRAM_STRIDE + lane] + 1e-6f);
        token.q_scale *= rsqrt(memory.q_squares[lane] + 1e-6f);
    }
    const int shared_by = rule.value_heads / rule.key_heads;
    ROLLED for (int job = simd; job < 2 * shared_by; job += PREPARE_THREADS / 32) {
        const int member = job % shared_by;
        const int head =
            rule.tiled ? member * rule.key_heads + key_head : key_head * shared_by + member;
        if (lane < size) {
            const long row = sequence.row, position = first + lane;
            token.fade = exp(load_any(g, rule.g.dtype,
                                      row * rule.g.stride[0] + position * rule.g.stride[1] +
                                          head * rule.g.stride[2]));
            token.beta = load_any(beta, rule.beta.dtype,
                                  row * rule.beta.stride[0] + position * rule.beta.stride[1] +
                                      head * rule.beta.stride[2]);
        }
        const long entry = long(record) * rule.value_heads + head;
        device Factor *mix = mixes + entry * (Shape::mix_rows * CHUNK);
        if (job < shared_by)
            write_solve(mix + CHUNK * CHUNK, memory.gram, token, lane);
        else
            write_attend(mix, vectors + entry * (CHUNK_VECTORS * CHUNK), gram + CHUNK * GRAM_STRIDE,
                         token, lane);
    }
}

// Attends with a few rows, in float32 and without matrix units: the kernel of a decode step.
//
// Keys and values go from memory straight to registers. A lane holds eight elements of a key, so a
// SIMD group takes up to four keys side by side, and each such team of lanes has a softmax of its
// own (Milakov and Gimelshein's online form) until the end.
#include "common/strided_floats.h"
#include "splits.h"

#define SIMDS VECTOR_ROWS // each prepares one row, and merges it at the end

struct VectorMemory {
    float4 queries[VECTOR_ROWS][MAX_HEAD_DIM / 4];
    int2 seen[VECTOR_ROWS]; // each row's visible keys
    float4 sums[VECTOR_ROWS][SIMDS][2][32];
    float2 stats[VECTOR_ROWS][SIMDS][32];
};

inline int teams_of(constant AttentionParams &p) {
    return p.pitch == 64 ? 4 : p.pitch == 128 ? 2 : 1;
}

// Which eight elements are this lane's.
inline int part_of(constant AttentionParams &p, Place at) {
    return int(at.lane) & ((p.pitch >> 3) - 1);
}

struct Eight {
    float4 quad[2];
};

// Eight elements as they were loaded. Those of a 16-bit cache take only `low`.
struct EightBits {
    uint4 low, high;
};

// Elements 8 * part on of a cell's head, or zeros where there are none.
template <int Type>
inline EightBits fetch_eight(constant AttentionParams &p, const device uchar *base,
                             constant Operand &cache, Cell cell, int kv_head, int part) {
    EightBits bits = {uint4(0u), uint4(0u)};
    if (cell.page < 0 || 8 * part >= p.dim)
        return bits;
    if (Type == ANY_FLOAT) {
        const long first = head_at(cache, cell.page, cell.row, kv_head);
        const StridedFloats head = strided_floats(base, cache, first, 3);
        const int left = p.dim - 8 * part;
        UNROLL for (int i = 0; i < 4; ++i) {
            bits.low[i] = i < left ? bits_at(head, 8 * part + i) : 0u;
            bits.high[i] = i + 4 < left ? bits_at(head, 8 * part + i + 4) : 0u;
        }
        return bits;
    }
    const device uint4 *head = (const device uint4 *)base + unit_at(p, cell, kv_head);
    bits.low = head[Type == FLOAT32 ? 2 * part : part];
    if (Type == FLOAT32)
        bits.high = head[2 * part + 1];
    return bits;
}

template <int Type>
inline Eight widened(EightBits bits, int dtype) {
    const bool packed = Type == FLOAT16 || Type == BFLOAT16;
    const int known = Type == ANY_FLOAT ? dtype : Type;
    Eight x;
    x.quad[0] = from_quad<Type>(bits.low, known);
    x.quad[1] = from_quad<Type>(packed ? uint4(bits.low.z, bits.low.w, 0u, 0u) : bits.high, known);
    return x;
}

// The keys that a team takes at a time, from `first` on and `teams` apart.
template <int Depth>
struct Block {
    EightBits keys[Depth], values[Depth];
    int positions[Depth]; // -1 where there is no key
};

// `first` is the SIMD group's first key. Each of its lanes finds one cell.
template <int Type, int Depth>
inline Block<Depth> fetch_block(constant AttentionParams &p, const device uchar *key_cache,
                                const device uchar *value_cache, const device int *page_table,
                                Work work, int first, Place at) {
    const int teams = teams_of(p), team = int(at.lane) * teams >> 5, part = part_of(p, at);
    const Cell own = cell_at(p, page_table, work.chunk, first + int(at.lane), work.keys.end);
    Block<Depth> block;
    UNROLL for (int n = 0; n < Depth; ++n) {
        const ushort key = ushort(n * teams + team);
        const Cell cell = {simd_shuffle(own.page, key), simd_shuffle(own.row, key)};
        block.keys[n] = fetch_eight<Type>(p, key_cache, p.key_cache, cell, work.kv_head, part);
        block.values[n] =
            fetch_eight<Type>(p, value_cache, p.value_cache, cell, work.kv_head, part);
        block.positions[n] = cell.page < 0 ? -1 : first + int(key);
    }
    return block;
}

// A team's running softmax of one row.
struct Row {
    Eight query, sum;
    float top, total;
};

template <int Type, int Depth>
inline void add_block(constant AttentionParams &p, thread const Block<Depth> &block,
                      const threadgroup int2 *seen, thread Row *rows) {
    float scores[VECTOR_ROWS][Depth];
    UNROLL for (int n = 0; n < Depth; ++n) {
        const Eight key = widened<Type>(block.keys[n], p.key_cache.dtype);
        UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
            float sum = 0.0f;
            UNROLL for (int i = 0; i < 8; ++i) {
                sum = fma(rows[r].query.quad[i / 4][i % 4], key.quad[i / 4][i % 4], sum);
            }
            scores[r][n] = sum;
        }
    }
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < 8 || 8 * distance < p.pitch) {
            UNROLL for (int i = 0; i < VECTOR_ROWS * Depth; ++i) {
                scores[i / Depth][i % Depth] +=
                    simd_shuffle_xor(scores[i / Depth][i % Depth], ushort(distance));
            }
        }
    }
    UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
        float top = rows[r].top;
        UNROLL for (int n = 0; n < Depth; ++n) {
            const int position = block.positions[n];
            if (position < seen[r].x || position >= seen[r].y)
                scores[r][n] = -INFINITY;
            top = max(top, scores[r][n]);
        }
        const float kept = exp2(rows[r].top - top);
        rows[r].top = top;
        rows[r].total *= kept;
        UNROLL for (int h = 0; h < 2; ++h) rows[r].sum.quad[h] *= kept;
    }
    UNROLL for (int n = 0; n < Depth; ++n) {
        const Eight value = widened<Type>(block.values[n], p.value_cache.dtype);
        UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
            const float weight = exp2(scores[r][n] - rows[r].top);
            rows[r].total += weight;
            UNROLL for (int h = 0; h < 2; ++h) {
                if (scores[r][n] != -INFINITY) // a hidden value may be NaN
                    rows[r].sum.quad[h] = fma(value.quad[h], float4(weight), rows[r].sum.quad[h]);
            }
        }
    }
}

// Merges the teams' results into the threadgroup's.
inline void write_rows(constant AttentionParams &p, Work work, thread const Row *rows,
                       device float *sums, device float *stats, threadgroup VectorMemory &memory,
                       Place at) {
    UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
        UNROLL for (int h = 0; h < 2; ++h) memory.sums[r][at.simd][h][at.lane] =
            rows[r].sum.quad[h];
        memory.stats[r][at.simd][at.lane] = float2(rows[r].top, rows[r].total);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int row = int(at.simd);
    float top = NO_SCORE, total = 0.0f;
    UNROLL for (int simd = 0; simd < SIMDS; ++simd) {
        top = max(top, memory.stats[row][simd][at.lane].x);
    }
    top = simd_max(top);
    float4 low = float4(0.0f), high = float4(0.0f);
    UNROLL for (int simd = 0; simd < SIMDS; ++simd) {
        const float2 both = memory.stats[row][simd][at.lane];
        const float weight = exp2(both.x - top);
        total = fma(both.y, weight, total);
        low = fma(memory.sums[row][simd][0][at.lane], float4(weight), low);
        high = fma(memory.sums[row][simd][1][at.lane], float4(weight), high);
    }
    ROLLED for (int distance = p.pitch >> 3; distance < 32; distance *= 2) {
        total += simd_shuffle_xor(total, ushort(distance));
        low += simd_shuffle_xor(low, ushort(distance));
        high += simd_shuffle_xor(high, ushort(distance));
    }
    const int index = partial_at(p, work, row, at), first = 8 * int(at.lane);
    if (row < work.rows && first < p.pitch) {
        store4(sums + index * p.pitch + first, low);
        store4(sums + index * p.pitch + first + 4, high);
        if (first == 0)
            ((device float2 *)stats)[index] = float2(top, total);
    }
}

// `Type` is that of both caches, which then have strides in units, or else ANY_FLOAT.
template <int Type, int Depth>
KERNEL void attention_vector(constant AttentionParams &p, const device uchar *q,
                             const device uchar *key_cache, const device uchar *value_cache,
                             const device float *frequencies, const device uchar *q_norm,
                             const device int *start_pos, const device int *page_table,
                             const device int *offsets, const device int *lengths,
                             const device int *slots, device float *queries, device float *sums,
                             device float *stats, threadgroup VectorMemory &memory, Place at) {
    const float4 own_frequencies = load_frequencies(p, frequencies, at);
    const Chunk chunk =
        chunk_at(p, start_pos, offsets, lengths, slots, int(at.group.x), int(at.lane));
    const Work work = work_at(p, chunk, VECTOR_ROWS, at);
    if (work.rows <= 0)
        return;

    // The first keys are on their way while the queries are prepared.
    const int row = int(at.simd), i = token_of(p, work, row);
    int first = work.keys.begin + row * Depth * teams_of(p);
    const Head gains = load_head(p, q_norm, p.q_norm, 0, p.apart, at);
    Head query = load_query(p, q, work, row, at);
    Block<Depth> block =
        fetch_block<Type, Depth>(p, key_cache, value_cache, page_table, work, first, at);
    const Rotation by = rotation_at(p, own_frequencies, chunk.start + i);
    query = query_of(p, query, gains, by, FLOAT32, work, row, queries, at);
    UNROLL for (int n = 0; n < 8; ++n, query = shifted(query, 0.0f)) {
        ((threadgroup float *)memory.queries[row])[element_of(n, p.apart, at)] = query.low.x;
    }
    if (at.lane == 0u) {
        const Keys seen = visible_keys(p, chunk, i);
        memory.seen[row] = int2(seen.begin, seen.end);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Row rows[VECTOR_ROWS];
    UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
        UNROLL for (int h = 0; h < 2; ++h) {
            rows[r].query.quad[h] = memory.queries[r][2 * part_of(p, at) + h];
            rows[r].sum.quad[h] = float4(0.0f);
        }
        rows[r].top = NO_SCORE;
        rows[r].total = 0.0f;
    }
    ROLLED while (first < work.keys.end) {
        add_block<Type, Depth>(p, block, memory.seen, rows);
        first += p.splits << p.split_shift;
        if (first < work.keys.end)
            block =
                fetch_block<Type, Depth>(p, key_cache, value_cache, page_table, work, first, at);
    }
    write_rows(p, work, rows, sums, stats, memory, at);
}

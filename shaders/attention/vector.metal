// Attends with a few rows, in float32 and without matrix units: the kernel of a decode step.
//
// Keys and values go from memory straight to registers. A lane holds eight elements of a key, so a
// SIMD group takes up to four keys side by side, and each such team of lanes has a softmax of its
// own (Milakov and Gimelshein's online form) until the end.
#include "common/strand.h"
#include "splits.h"

#define HELD 4 // the SIMD groups whose sums fit threadgroup memory at once

template <int Simds>
struct VectorMemory {
    float4 queries[VECTOR_ROWS][MAX_HEAD_DIM / 4];
    float4 sums[HELD][VECTOR_ROWS][2][32];
    float tops[VECTOR_ROWS][Simds], totals[VECTOR_ROWS][Simds];
};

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
        const Strand head = strand(base, cache, first, 3);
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
    const int lanes = p.pitch / 8, teams = MAX_HEAD_DIM / p.pitch;
    const int team = int(at.lane) * teams / 32, part = int(at.lane) & (lanes - 1);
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
    Keys seen;
};

template <int Type, int Depth>
inline void add_block(constant AttentionParams &p, thread const Block<Depth> &block,
                      thread Row *rows) {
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
            if (position < rows[r].seen.begin || position >= rows[r].seen.end)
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
template <int Simds>
inline void write_rows(constant AttentionParams &p, Work work, thread Row *rows, device float *sums,
                       device float *stats, threadgroup VectorMemory<Simds> &memory, Place at) {
    const int lanes = p.pitch / 8;
    UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
        const float top = simd_max(rows[r].top);
        if (at.lane == 0u)
            memory.tops[r][at.simd] = top;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
        const float kept = exp2(rows[r].top - simd_max(memory.tops[r][at.lane % uint(Simds)]));
        const bool leads = (int(at.lane) & (lanes - 1)) == 0;
        const float total = simd_sum(leads ? rows[r].total * kept : 0.0f);
        if (at.lane == 0u)
            memory.totals[r][at.simd] = total;
        UNROLL for (int h = 0; h < 2; ++h) rows[r].sum.quad[h] *= kept;
    }
    ROLLED for (uint turn = 0u; turn < uint(Simds / HELD); ++turn) {
        if (at.simd / HELD == turn) {
            UNROLL for (int i = 0; i < 2 * VECTOR_ROWS; ++i) {
                threadgroup float4 &held = memory.sums[at.simd % HELD][i / 2][i % 2][at.lane];
                held = rows[i / 2].sum.quad[i % 2] + (turn > 0u ? held : float4(0.0f));
            }
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    for (int i = int(at.index); i < work.rows * 64; i += 32 * Simds) {
        const int r = i / 64, part = i % 32, h = i / 32 % 2, index = work.partial + r * p.splits;
        float4 sum = float4(0.0f);
        for (int lane = part; lane < 32; lane += lanes) {
            UNROLL for (int simd = 0; simd < HELD; ++simd) sum += memory.sums[simd][r][h][lane];
        }
        if (part < lanes)
            store4(sums + index * p.pitch + 8 * part + 4 * h, sum);
        if (i % 64 == 0) {
            float2 both = float2(NO_SCORE, 0.0f);
            UNROLL for (int simd = 0; simd < Simds; ++simd) {
                both = float2(max(both.x, memory.tops[r][simd]), both.y + memory.totals[r][simd]);
            }
            ((device float2 *)stats)[index] = both;
        }
    }
}

// `Type` is that of both caches, which then have strides in units, or else ANY_FLOAT.
template <int Type, int Depth, int Simds>
KERNEL void attention_vector(constant AttentionParams &p, const device uchar *q,
                             const device uchar *key_cache, const device uchar *value_cache,
                             const device float *frequencies, const device uchar *q_norm,
                             const device int *start_pos, const device int *page_table,
                             const device int *offsets, const device int *lengths,
                             const device int *slots, device float *sums, device float *stats,
                             threadgroup VectorMemory<Simds> &memory, Place at) {
    const Chunk chunk =
        chunk_at(p, start_pos, offsets, lengths, slots, int(at.group.x), int(at.lane));
    const Work work = work_at(p, chunk, VECTOR_ROWS, at);
    if (work.rows == 0)
        return;

    // The first keys are on their way while the queries are prepared.
    const int own_keys = Depth * (MAX_HEAD_DIM / p.pitch), row = int(at.simd) % VECTOR_ROWS;
    int first = work.keys.begin + int(at.simd) * own_keys;
    const Rope rope = fetch_rope(p, frequencies, q_norm, p.q_norm, at);
    const HeadBits bits = fetch_query(p, q, work, row, at);
    Block<Depth> block =
        fetch_block<Type, Depth>(p, key_cache, value_cache, page_table, work, first, at);
    if (at.simd < uint(VECTOR_ROWS)) {
        const Head query = query_of(p, bits, rope, chunk, token_of(p, work, row), at);
        threadgroup float *to = (threadgroup float *)memory.queries[row];
        UNROLL for (int j = 0; j < PAIRS; ++j) {
            const int2 i = pair_at(p, p.turned, j, at);
            to[i.x] = query.pair[j].x;
            to[i.y] = query.pair[j].y;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Row rows[VECTOR_ROWS];
    UNROLL for (int r = 0; r < VECTOR_ROWS; ++r) {
        UNROLL for (int h = 0; h < 2; ++h) {
            rows[r].query.quad[h] = memory.queries[r][2 * (int(at.lane) & (p.pitch / 8 - 1)) + h];
            rows[r].sum.quad[h] = float4(0.0f);
        }
        rows[r].top = NO_SCORE;
        rows[r].total = 0.0f;
        rows[r].seen = visible_keys(p, chunk, token_of(p, work, min(r, work.rows - 1)));
    }
    ROLLED while (first < work.keys.end) {
        add_block<Type, Depth>(p, block, rows);
        first += Simds * own_keys;
        if (first < work.keys.end)
            block =
                fetch_block<Type, Depth>(p, key_cache, value_cache, page_table, work, first, at);
    }
    write_rows<Simds>(p, work, rows, sums, stats, memory, at);
}

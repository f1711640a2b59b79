// Attends with a few rows, in float32 and without matrix units: the kernel of a decode step.
//
// Keys and values go from memory straight to registers. A lane holds eight elements of each slice
// of a key, so a SIMD group takes up to four short keys side by side, and each such team of lanes
// has an online softmax of its own (Milakov and Gimelshein) until the end.
#include "common/strided_floats.h"
#include "splits.h"

#define SIMDS VECTOR_SIMDS // each prepares a row, if there is one, and merges a slice at the end

struct VectorMemory {
    float4 queries[SIMDS * SLICE / 4];
    int2 seen[SIMDS];                 // each row's visible keys
    float4 sums[SIMDS][SIMDS][2][32]; // by slice of a row, and then by SIMD group
    float2 stats[SIMDS][SIMDS][32];
};

inline int teams_of(constant AttentionParams &p) {
    return p.pitch == 64 ? 4 : p.pitch == 128 ? 2 : 1;
}

// Which eight elements of a slice are this lane's.
inline int part_of(constant AttentionParams &p, int slice, Place at) {
    return (int(at.lane) & ((p.pitch >> 3) - 1)) + 32 * slice;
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
template <int Depth, int Slices>
struct Block {
    EightBits keys[Depth][Slices], values[Depth][Slices];
    int positions[Depth]; // -1 where there is no key
};

// `first` is the SIMD group's first key, and `own` the cell of key `first + lane`.
template <int Type, int Depth, int Slices>
inline Block<Depth, Slices> fetch_block(constant AttentionParams &p, const device uchar *key_cache,
                                        const device uchar *value_cache, int kv_head, int first,
                                        Cell own, Place at) {
    const int teams = teams_of(p), team = int(at.lane) * teams >> 5;
    Block<Depth, Slices> block;
    UNROLL for (int n = 0; n < Depth; ++n) {
        const ushort key = ushort(n * teams + team);
        const Cell cell = {simd_shuffle(own.page, key), simd_shuffle(own.row, key)};
        UNROLL for (int s = 0; s < Slices; ++s) {
            const int part = part_of(p, s, at);
            block.keys[n][s] = fetch_eight<Type>(p, key_cache, p.key_cache, cell, kv_head, part);
            block.values[n][s] =
                fetch_eight<Type>(p, value_cache, p.value_cache, cell, kv_head, part);
        }
        block.positions[n] = cell.page < 0 ? -1 : first + int(key);
    }
    return block;
}

// A team's online softmax of one row.
template <int Slices>
struct Row {
    float4 query[2 * Slices], sum[2 * Slices];
    float top, total;
};

template <int Type, int Depth, int Slices, int Rows>
inline void add_block(constant AttentionParams &p, thread const Block<Depth, Slices> &block,
                      const threadgroup int2 *seen, thread Row<Slices> *rows) {
    float scores[Rows][Depth];
    UNROLL for (int n = 0; n < Depth; ++n) {
        UNROLL for (int r = 0; r < Rows; ++r) scores[r][n] = 0.0f;
        UNROLL for (int s = 0; s < Slices; ++s) {
            const Eight key = widened<Type>(block.keys[n][s], p.key_cache.dtype);
            UNROLL for (int i = 0; i < 8 * Rows; ++i) {
                const int r = i / 8, h = i / 4 % 2;
                scores[r][n] =
                    fma(rows[r].query[2 * s + h][i % 4], key.quad[h][i % 4], scores[r][n]);
            }
        }
    }
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < 8 || 8 * distance < p.pitch) {
            UNROLL for (int i = 0; i < Rows * Depth; ++i) {
                scores[i / Depth][i % Depth] +=
                    simd_shuffle_xor(scores[i / Depth][i % Depth], ushort(distance));
            }
        }
    }
    UNROLL for (int r = 0; r < Rows; ++r) {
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
        UNROLL for (int h = 0; h < 2 * Slices; ++h) rows[r].sum[h] *= kept;
    }
    UNROLL for (int n = 0; n < Depth; ++n) {
        UNROLL for (int r = 0; r < Rows; ++r) {
            const float weight = exp2(scores[r][n] - rows[r].top);
            rows[r].total += weight;
            UNROLL for (int h = 0; h < 2 * Slices; ++h) {
                const Eight value = widened<Type>(block.values[n][h / 2], p.value_cache.dtype);
                if (scores[r][n] != -INFINITY) // a hidden value may be NaN
                    rows[r].sum[h] = fma(value.quad[h % 2], float4(weight), rows[r].sum[h]);
            }
        }
    }
}

// Merges the teams' results into the threadgroup's.
template <int Slices, int Rows>
inline void write_rows(constant AttentionParams &p, Work work, thread const Row<Slices> *rows,
                       device float *sums, device float *stats, threadgroup VectorMemory &memory,
                       Place at) {
    UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int h = 0; h < 2 * Slices; ++h) {
            memory.sums[r * Slices + h / 2][at.simd][h % 2][at.lane] = rows[r].sum[h];
        }
        memory.stats[r][at.simd][at.lane] = float2(rows[r].top, rows[r].total);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int row = int(at.simd) / Slices;
    if (row >= work.rows)
        return;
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
        low = fma(memory.sums[at.simd][simd][0][at.lane], float4(weight), low);
        high = fma(memory.sums[at.simd][simd][1][at.lane], float4(weight), high);
    }
    ROLLED for (int distance = p.pitch >> 3; distance < 32; distance *= 2) {
        total += simd_shuffle_xor(total, ushort(distance));
        low += simd_shuffle_xor(low, ushort(distance));
        high += simd_shuffle_xor(high, ushort(distance));
    }
    const int index = partial_of(p, work, row, at);
    const int first = int(at.simd) % Slices * SLICE + 8 * int(at.lane);
    if (first < p.pitch) {
        store4(sums + index * p.pitch + first, low);
        store4(sums + index * p.pitch + first + 4, high);
        if (first == 0)
            ((device float2 *)stats)[index] = float2(top, total);
    }
}

// Writes the partial result of a step's own key, if that has a cell, for one row.
template <int Slices>
inline void write_own_key(constant AttentionParams &p, Head<Slices> query, Entry<Slices> entry,
                          Cell cell, int index, device float *sums, device float *stats, Place at) {
    const float score = head_dot(query, entry.key);
    const bool weighs = cell.page >= 0 && score != -INFINITY;
    const Slice none = {float4(0.0f), float4(0.0f)};
    UNROLL for (int s = 0; s < Slices; ++s) {
        store_quads(sums + index * p.pitch, pairs_of<Slices>(s, 0, at), p.pitch,
                    weighs ? entry.value.slice[s] : none);
    }
    if (at.lane == 0u)
        ((device float2 *)stats)[index] = weighs ? float2(score, 1.0f) : float2(NO_SCORE, 0.0f);
}

// `Type` is that of both caches, which then have strides in units, or else ANY_FLOAT. A step stores
// its own key through `stored_keys` and `stored_values`, in a cell that no split reads.
template <int Type, int Depth, int Slices, int Rows>
KERNEL void attention_vector(constant AttentionParams &p, const device uchar *q,
                             const device uchar *k, const device uchar *v,
                             const device uchar *key_cache, const device uchar *value_cache,
                             const device float *frequencies, const device uchar *q_norm,
                             const device uchar *k_norm, const device int *start_pos,
                             const device int *page_table, const device int *blocks,
                             const device int *offsets, const device int *lengths,
                             const device int *slots, device uchar *stored_keys,
                             device uchar *stored_values, device float *sums, device float *stats,
                             threadgroup VectorMemory &memory, Place at) {
    const Frequencies<Slices> own_frequencies = load_frequencies<Slices>(p, frequencies, at);
    const Work work = work_at(p, start_pos, offsets, lengths, slots, at);
    if (work.rows <= 0)
        return;
    const int row = int(at.simd), head = head_of(p, work, row), i = token_of(p, work, row);
    const int token = work.span.token + i, position = work.chunk.start + work.span.first + i;

    if (p.stepping && at.group.z == 0u) {
        if (row >= work.rows)
            return;
        const Cell cell = cell_at(p, page_table, work.chunk, position, p.capacity);
        const Query<Slices> query =
            load_query<Slices>(p, q, q_norm, work.span.row, token, head, at);
        Entry<Slices> entry =
            load_entry<Slices>(p, k, v, k_norm, work.span.row, token, work.kv_head, at);
        entry = prepared(p, entry, own_frequencies, position, at);
        write_own_key(p, prepared(p, query, own_frequencies, position, at), entry, cell,
                      partial_of(p, work, row, at), sums, stats, at);
        if (head == work.kv_head * p.group)
            store_entry(p, stored_keys, stored_values, entry, cell, work.kv_head, at);
        return;
    }

    // The first keys are on their way while the queries are prepared.
    int first = work.keys.begin + row * Depth * teams_of(p);
    Cell cell = cell_of(p, page_table, blocks, work, first + int(at.lane));
    const Query<Slices> loaded = load_query<Slices>(p, q, q_norm, work.span.row, token, head, at);
    Block<Depth, Slices> block =
        fetch_block<Type, Depth, Slices>(p, key_cache, value_cache, work.kv_head, first, cell, at);
    if (row < Rows) {
        const Head<Slices> query = prepared(p, loaded, own_frequencies, position, at);
        threadgroup float *to = (threadgroup float *)memory.queries + row * Slices * SLICE;
        UNROLL for (int s = 0; s < Slices; ++s) {
            Slice x = query.slice[s];
            UNROLL for (int n = 0; n < 8; ++n, x = shifted(x, 0.0f)) {
                to[element_of(pairs_of<Slices>(s, p.apart, at), n)] = x.low.x;
            }
        }
        const Keys seen = keys_of(p, work, row);
        if (at.lane == 0u)
            memory.seen[row] = int2(seen.begin, seen.end);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Row<Slices> rows[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int h = 0; h < 2 * Slices; ++h) {
            const int quad = 2 * part_of(p, h / 2, at) + h % 2;
            rows[r].query[h] = memory.queries[r * Slices * SLICE / 4 + quad];
            rows[r].sum[h] = float4(0.0f);
        }
        rows[r].top = NO_SCORE;
        rows[r].total = 0.0f;
    }
    ROLLED while (first < work.keys.end) {
        first += p.splits << p.split_shift;
        cell = cell_of(p, page_table, blocks, work, first + int(at.lane));
        add_block<Type, Depth, Slices, Rows>(p, block, memory.seen, rows);
        if (first < work.keys.end)
            block = fetch_block<Type, Depth, Slices>(p, key_cache, value_cache, work.kv_head, first,
                                                     cell, at);
    }
    write_rows<Slices, Rows>(p, work, rows, sums, stats, memory, at);
}

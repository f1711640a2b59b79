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

template <int Dim>
inline int teams_of(constant AttentionParams &p) {
    return PITCH == 64 ? 4 : PITCH == 128 ? 2 : 1;
}

// Which eight elements of a slice are this lane's.
template <int Dim>
inline int part_of(constant AttentionParams &p, int slice, Place at) {
    return (int(at.lane) & ((PITCH >> 3) - 1)) + 32 * slice;
}

struct Eight {
    float4 quad[2];
};

// Eight elements as they were loaded. Those of a 16-bit cache take only `low`.
struct EightBits {
    uint4 low, high;
};

// Elements 8 * part on of a cell's head, or zeros where there are none.
template <int Type, int Dim>
inline EightBits fetch_eight(constant AttentionParams &p, const device uchar *base,
                             constant Operand &cache, Cell cell, int kv_head, int part) {
    EightBits bits;
    bits.low = bits.high = uint4(0u);
    if (cell.page < 0 || (!USUAL && 8 * part >= p.dim))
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
template <int Depth, int Dim>
struct Block {
    EightBits keys[Depth][SLICES], values[Depth][SLICES];
    int positions[Depth]; // -1 where there is no key
};

// `first` is the SIMD group's first key, and `own` the unchecked cell of key `first + lane`.
template <int Type, int Depth, int Dim>
inline Block<Depth, Dim> fetch_block(constant AttentionParams &p, const device uchar *key_cache,
                                     const device uchar *value_cache, int kv_head, int first,
                                     Cell own, Place at) {
    const int teams = teams_of<Dim>(p), team = int(at.lane) * teams >> 5;
    own = checked(p, own);
    Block<Depth, Dim> block;
    UNROLL for (int n = 0; n < Depth; ++n) {
        const ushort key = ushort(n * teams + team);
        const Cell cell = {simd_shuffle(own.page, key), simd_shuffle(own.row, key)};
        UNROLL for (int s = 0; s < SLICES; ++s) {
            const int part = part_of<Dim>(p, s, at);
            block.keys[n][s] =
                fetch_eight<Type, Dim>(p, key_cache, p.key_cache, cell, kv_head, part);
            block.values[n][s] =
                fetch_eight<Type, Dim>(p, value_cache, p.value_cache, cell, kv_head, part);
        }
        block.positions[n] = cell.page < 0 ? -1 : first + int(key);
    }
    return block;
}

// A team's online softmax of one row.
template <int Dim>
struct Row {
    float4 query[2 * SLICES], sum[2 * SLICES];
    float top, total;
};

template <int Type, int Depth, int Dim, int Rows>
inline void add_block(constant AttentionParams &p, thread const Block<Depth, Dim> &block,
                      const threadgroup int2 *seen, thread Row<Dim> *rows) {
    float scores[Rows][Depth];
    UNROLL for (int n = 0; n < Depth; ++n) {
        UNROLL for (int r = 0; r < Rows; ++r) scores[r][n] = 0.0f;
        UNROLL for (int s = 0; s < SLICES; ++s) {
            const Eight key = widened<Type>(block.keys[n][s], p.key_cache.dtype);
            UNROLL for (int i = 0; i < 8 * Rows; ++i) {
                const int r = i / 8, h = i / 4 % 2;
                scores[r][n] =
                    fma(rows[r].query[2 * s + h][i % 4], key.quad[h][i % 4], scores[r][n]);
            }
        }
    }
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < 8 || 8 * distance < PITCH) {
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
        UNROLL for (int h = 0; h < 2 * SLICES; ++h) rows[r].sum[h] *= kept;
    }
    UNROLL for (int n = 0; n < Depth; ++n) {
        UNROLL for (int r = 0; r < Rows; ++r) {
            const float weight = exp2(scores[r][n] - rows[r].top);
            rows[r].total += weight;
            UNROLL for (int h = 0; h < 2 * SLICES; ++h) {
                const Eight value = widened<Type>(block.values[n][h / 2], p.value_cache.dtype);
                if (scores[r][n] != -INFINITY) // a hidden value may be NaN
                    rows[r].sum[h] = fma(value.quad[h % 2], float4(weight), rows[r].sum[h]);
            }
        }
    }
}

// Merges the teams' results into the threadgroup's.
template <int Dim, int Rows>
inline void write_rows(constant AttentionParams &p, Work work, thread const Row<Dim> *rows,
                       device float *sums, device float *stats, threadgroup VectorMemory &memory,
                       Place at) {
    UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int h = 0; h < 2 * SLICES; ++h) {
            memory.sums[r * SLICES + h / 2][at.simd][h % 2][at.lane] = rows[r].sum[h];
        }
        memory.stats[r][at.simd][at.lane] = float2(rows[r].top, rows[r].total);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int row = int(at.simd) / SLICES;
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
    ROLLED for (int distance = PITCH >> 3; distance < 32; distance *= 2) {
        total += simd_shuffle_xor(total, ushort(distance));
        low += simd_shuffle_xor(low, ushort(distance));
        high += simd_shuffle_xor(high, ushort(distance));
    }
    const int index = partial_of(p, work, row, int(at.group.z));
    const int first = int(at.simd) % SLICES * SLICE + 8 * int(at.lane);
    if (first < PITCH) {
        store4(sums + index * PITCH + first, low);
        store4(sums + index * PITCH + first + 4, high);
        if (first == 0)
            ((device float2 *)stats)[index] = float2(top, total);
    }
}

// Stores a step's own key, and writes it as partial result `split` of this SIMD group's row.
template <int Dim>
inline void add_own_key(constant AttentionParams &p, Work work, Query<Dim> query, Entry<Dim> entry,
                        Rotations<Dim> by, Cell cell, int split, device uchar *stored_keys,
                        device uchar *stored_values, device float *sums, device float *stats,
                        Place at) {
    const int row = int(at.simd), index = partial_of(p, work, row, split);
    entry = prepared(p, entry, by, at);
    const float score = head_dot(prepared(p, query, by, at), entry.key);
    cell = checked(p, cell);
    const bool weighs = cell.page >= 0 && score != -INFINITY;
    Slice none;
    none.low = none.high = float4(0.0f);
    UNROLL for (int s = 0; s < SLICES; ++s) {
        store_quads(sums + index * PITCH, pairs_of<Dim>(s, 0, at), PITCH,
                    weighs ? entry.value.slice[s] : none);
    }
    if (at.lane == 0u)
        ((device float2 *)stats)[index] = weighs ? float2(score, 1.0f) : float2(NO_SCORE, 0.0f);
    if (head_of(p, work, row) == work.kv_head * p.group)
        store_entry(p, stored_keys, stored_values, entry, cell, work.kv_head, at);
}

// `Type` is that of both caches, which then have strides in units, or else ANY_FLOAT. A step stores
// its own key through `stored_keys` and `stored_values`, in a cell that no split reads.
template <int Type, int Depth, int Dim, int Rows, bool Step>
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
    const Frequencies<Dim> own_frequencies = load_frequencies<Dim>(p, frequencies, at);
    const Work work = work_at<Dim, Step>(p, start_pos, offsets, lengths, slots, at);
    if (work.rows <= 0)
        return;
    const int row = int(at.simd), head = head_of(p, work, row), i = token_of(p, work, row);
    const int token = work.span.token + i, position = work.chunk.start + work.span.first + i;

    // A step's own key goes to the first split that has no others, or else to the last.
    const int busy = partials_of(p, work.chunk) - p.stepping;
    if (p.stepping && int(at.group.z) == min(busy, p.last_split) && row < work.rows) {
        const Cell cell = unchecked_cell(p, page_table, work.chunk, position, p.capacity);
        const Query<Dim> query = load_query<Dim>(p, q, q_norm, work.span.row, token, head, at);
        const Entry<Dim> entry =
            load_entry<Dim>(p, k, v, k_norm, work.span.row, token, work.kv_head, at);
        add_own_key(p, work, query, entry, rotations_at(p, own_frequencies, position), cell, busy,
                    stored_keys, stored_values, sums, stats, at);
    }
    if (int(at.group.z) >= busy)
        return;

    // The first keys are on their way while the queries are prepared.
    int first = work.keys.begin + row * Depth * teams_of<Dim>(p);
    Cell cell = cell_of(p, page_table, blocks, work, first + int(at.lane));
    const Query<Dim> loaded = load_query<Dim>(p, q, q_norm, work.span.row, token, head, at);
    Block<Depth, Dim> block =
        fetch_block<Type, Depth, Dim>(p, key_cache, value_cache, work.kv_head, first, cell, at);
    if (row < Rows) {
        const Head<Dim> query = prepared(p, loaded, rotations_at(p, own_frequencies, position), at);
        threadgroup float *to = (threadgroup float *)memory.queries + row * SLICES * SLICE;
        UNROLL for (int s = 0; s < SLICES; ++s) {
            Slice x = query.slice[s];
            UNROLL for (int n = 0; n < 8; ++n, x = shifted(x, 0.0f)) {
                to[element_of(pairs_of<Dim>(s, p.apart, at), n)] = x.low.x;
            }
        }
        const Keys seen = keys_of(p, work, row);
        if (at.lane == 0u)
            memory.seen[row] = int2(seen.begin, seen.end);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Row<Dim> rows[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int h = 0; h < 2 * SLICES; ++h) {
            const int quad = 2 * part_of<Dim>(p, h / 2, at) + h % 2;
            rows[r].query[h] = memory.queries[r * SLICES * SLICE / 4 + quad];
            rows[r].sum[h] = float4(0.0f);
        }
        rows[r].top = NO_SCORE;
        rows[r].total = 0.0f;
    }
    // The SIMD groups take equally many turns, so that compilers see that no lane leaves early.
    ROLLED for (int turn = work.keys.begin; turn < work.keys.end;) {
        turn += p.splits << p.split_shift;
        first += p.splits << p.split_shift;
        cell = cell_of(p, page_table, blocks, work, first + int(at.lane));
        add_block<Type, Depth, Dim, Rows>(p, block, memory.seen, rows);
        if (turn < work.keys.end)
            block = fetch_block<Type, Depth, Dim>(p, key_cache, value_cache, work.kv_head, first,
                                                  cell, at);
    }
    write_rows<Dim, Rows>(p, work, rows, sums, stats, memory, at);
}

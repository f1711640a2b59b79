// The block form of the gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks").
//
// Within a chunk that starts from state S, let decay(i, j) be the product of exp(g) over tokens
// j + 1..i, and D[i] be token i's delta. With q and k as they are stored, not normalised,
//
//   D = solve (V - read_k * (K S))
//   O = read_q * (Q S) + attend D
//   S = carry * S + K^T (to_end * D)
//
// where `solve` and `attend` are lower triangular, and `carry` and the three vectors scale rows.
// None of these depends on S, so delta_prepare makes them for all chunks at once, and delta_scan
// then walks each sequence with S in registers.
#pragma once

#include "common/common.h"
#include "common/sequence.h"
#include "common/tile.h"
#include "delta_range.h"
#include "params.h"

#define CHUNK 32 // tokens; one to a lane while the triangular system is solved
#define CHUNK_THREADS 128

// For each value head, a record holds CHUNK floats of each of these.
enum ChunkVector { READ_K, READ_Q, TO_END, SCALARS, CHUNK_VECTORS };
// The first of SCALARS. If a chunk's keys are ALIKE, its deltas nearly cancel, and each 16-bit
// factor needs a second part. delta_range.h explains the divisors.
enum ChunkScalar { CARRY, ALIKE, ATTEND_DIVISOR, TO_END_DIVISOR, SOLVE_DIVISOR };

// Sizes, for matrix operands of type Factor and keys of up to Width. A unit is 16 bytes.
template <typename Factor, int Width>
struct ChunkShape {
    enum {
        per_unit = 16 / sizeof(Factor),
        // Threadgroup memory holds one panel of columns: CHUNK rows of k, then CHUNK rows of q.
        panel_width = Width < 16 * per_unit ? Width : 16 * per_unit,
        panel_stride = panel_width + per_unit,
        row_units = panel_width / per_unit,
        rows_at_once = CHUNK_THREADS / row_units,
        // A record's mix is `attend`, then `solve` as a sum of parts. With a repeated key the
        // entries of a row of `solve` nearly cancel, which 16 bits would not preserve.
        solve_parts = sizeof(Factor) == 2 ? 2 : 1,
        mix_rows = (1 + solve_parts) * CHUNK,
        mix_row_units = CHUNK / per_unit,
        mix_units = mix_rows * mix_row_units,
        mix_stride = CHUNK + per_unit,
    };
};

// The upper right tile of each of a mix's three 16-bit matrices is free. They hold the second part
// of `attend`: that of its tile (down, across) is in matrix down + across.
inline int second_part_at(int down, int across, int stride) {
    return (down + across) * CHUNK * stride + TILE;
}

inline long place_of(constant Operand &layout, int row, int token, int head) {
    return row * layout.stride[0] + token * layout.stride[1] + head * layout.stride[2];
}

// One thread's share of a panel, on its way to threadgroup memory.
template <typename Factor, int Width>
struct PanelShare {
    typedef ChunkShape<Factor, Width> Shape;
    enum { count = CHUNK / Shape::rows_at_once };

    uint4 k[count], q[count];

    // `keys` and `queries` point at the chunk's first token. Missing rows and columns become zero,
    // and `whole` promises that there are none.
    void fetch(constant DeltaChunkParams &p, const device Factor *keys,
               const device Factor *queries, int first_column, int tokens, uint index, bool whole)
        thread {
        const int row = int(index / Shape::row_units);
        const int column = first_column + int(index % Shape::row_units) * Shape::per_unit;
        const int rows = column < p.rule.key_dim ? tokens - row : 0;
        UNROLL for (int i = 0; i < count; ++i) {
            const uint token = uint(row + i * Shape::rows_at_once);
            k[i] = q[i] = uint4(0u);
            if (whole || i * Shape::rows_at_once < rows) {
                k[i] =
                    *(const device uint4 *)(keys + (token * uint(p.keys.stride[1]) + uint(column)));
                q[i] = *(const device uint4 *)(queries +
                                               (token * uint(p.queries.stride[1]) + uint(column)));
            }
        }
    }
    void deliver(threadgroup uint4 *panel, uint index) const thread {
        panel += index + index / Shape::row_units;
        UNROLL for (int i = 0; i < count; ++i) {
            panel[i * Shape::rows_at_once * (Shape::row_units + 1)] = k[i];
            panel[(i * Shape::rows_at_once + CHUNK) * (Shape::row_units + 1)] = q[i];
        }
    }
};

// The kept tokens and the rest are cut up separately, so that the state to keep lies between
// chunks.
struct Chunks {
    int kept_count, count;
    int kept, length; // in tokens

    int start(int chunk) const thread {
        return chunk < kept_count ? chunk * CHUNK : kept + (chunk - kept_count) * CHUNK;
    }
    int size(int chunk) const thread {
        return min(CHUNK, (chunk < kept_count ? kept : length) - start(chunk));
    }
};

inline Chunks chunks_of(constant DeltaRuleParams &rule, Sequence sequence) {
    const int length = rule.outputs ? sequence.length : sequence.kept;
    const int kept_count = (sequence.kept + CHUNK - 1) / CHUNK;
    const int rest_count = (length - sequence.kept + CHUNK - 1) / CHUNK;
    const Chunks chunks = {kept_count, kept_count + rest_count, sequence.kept, length};
    return chunks;
}

// The first record of sequence `index`. It follows from where the sequence starts, with room for
// the partial chunks of earlier ones, so no pass over the lengths is needed.
inline int first_record(constant DeltaChunkParams &p, int index, int start) {
    return start / CHUNK + p.spare * (p.spacing ? start / p.spacing : index);
}

// The last sequence whose first record is not after `record`, or -1. All lanes call it together.
inline int record_owner(constant DeltaChunkParams &p, const device int *offsets, int record,
                        int lane) {
    if (p.rule.batch.offsets_step < 0)
        return record / p.spare;
    int after = p.rule.batch.sequences;
    for (int i = lane; i < p.rule.batch.sequences; i += 32) {
        // No sequence from i on starts before this, whatever the later offsets are.
        const int start =
            clamped(offsets[long(i) * p.rule.batch.offsets_step], 0, p.rule.batch.tokens);
        const int room = record - first_record(p, i, start);
        if (room < 0)
            after = min(after, i);
        else if (!p.spacing)
            after = min(after, i + room / p.spare + 1);
    }
    return simd_min(after) - 1;
}

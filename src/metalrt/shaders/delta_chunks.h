// The block form of the gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks").
//
// Within a chunk that starts from state S, let decay(i, j) be the product of exp(g) over tokens
// j + 1..i, and D[i] be token i's delta times the factor that normalises its key. With q and k as
// they are stored,
//
//   D = solve (V - read_k * (K S))
//   O = read_q * (Q S) + attend D
//   S = carry * S + K^T (to_end * D)
//
// where `solve` and `attend` are lower triangular, and `carry` and the three vectors scale rows.
// None of these depends on S, so delta_prepare makes them for all chunks at once, and delta_scan
// then walks each sequence with S in registers.
#pragma once

#include "common.h"
#include "params/delta_chunks.h"
#include "sequence.h"
#include "tile.h"

#define CHUNK 32 // tokens; one to a lane while the triangular system is solved

// A record holds CHUNK floats of each, for each value head.
enum ChunkVector { READ_K, READ_Q, TO_END, CARRY, CHUNK_VECTORS };

// A record's sizes, for matrix operands of type Factor and keys padded to Width. A unit is 16
// bytes.
template <typename Factor, int Width>
struct ChunkShape {
    enum {
        per_unit = 16 / sizeof(Factor),
        // For each key head: panels of columns, each with CHUNK rows of k and then of q.
        panel_width = Width < 16 * per_unit ? Width : 16 * per_unit,
        panels = Width / panel_width,
        row_units = panel_width / per_unit,
        panel_units = 2 * CHUNK * row_units,
        panel_stride = panel_width + per_unit, // in threadgroup memory
        // For each value head: `attend`, then `solve` as a sum of parts. With a repeated key the
        // entries of a row of `solve` nearly cancel, which one bfloat16 would not preserve.
        solve_parts = sizeof(Factor) == 2 ? 2 : 1,
        mix_rows = (1 + solve_parts) * CHUNK,
        mix_row_units = CHUNK / per_unit,
        mix_units = mix_rows * mix_row_units,
        mix_stride = CHUNK + per_unit,
    };
};

// The kept tokens and the rest are cut up separately, so that the state to keep lies between
// chunks.
struct Chunks {
    int kept_count, count;
    int kept, length; // in tokens

    int start(int chunk) const {
        return chunk < kept_count ? chunk * CHUNK : kept + (chunk - kept_count) * CHUNK;
    }
    int size(int chunk) const {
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

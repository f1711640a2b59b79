// Shares a batch's tokens out to threadgroups, in spans that each lie within one sequence.
//
// The grid of a packed batch follows its total number of tokens, however unequal the sequences are.
// `count_spans` in ops/_shared/sequences.py gives its size.
#pragma once

#include "common.h"
#include "sequence.h"

struct Span {
    int sequence;
    int row, token; // where it starts, along B and T
    int first;      // the same token, counted within the sequence; it may lie outside
};

// Span `number`, where each sequence is a row with `per_row` spans of `length` tokens.
inline Span row_span(int number, int length, int per_row) {
    const int row = per_row == 1 ? number : int(uint(number) / uint(per_row));
    const int token = (number - row * per_row) * length;
    return {row, row, token, token};
}

// Span `number`, where each has `length` tokens. Unless the batch is packed, each row has
// `per_row`. All 32 lanes call this together.
inline Span span_at(constant BatchParams &batch, const device int *offsets, int number, int length,
                    int per_row, Place at) {
    if (batch.offsets_step < 0)
        return row_span(number, length, per_row);
    // Sequence i has the numbers from start / length + i on, which leaves room for all its spans.
    int owner = 0, owner_start = 0, latest = 0;
    ROLLED for (int i = int(at.lane); i - int(at.lane) < batch.sequences; i += 32) {
        const long entry = long(min(i, batch.sequences)) * batch.offsets_step;
        int start = clamped(offsets[entry], latest, batch.tokens);
        UNROLL for (int distance = 1; distance < 32; distance *= 2) {
            start = max(start, simd_shuffle(start, ushort(max(int(at.lane) - distance, 0))));
        }
        latest = simd_shuffle(start, ushort(31));
        if (i == 0 || (i < batch.sequences && int(uint(start) / uint(length)) + i <= number)) {
            owner = i;
            owner_start = start;
        }
    }
    owner = simd_max(owner);
    owner_start = simd_max(owner_start);
    const int first = (number - owner - int(uint(owner_start) / uint(length))) * length;
    return {owner, 0, owner_start + first, first};
}

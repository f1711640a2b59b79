// What the decode kernels share. They take at most one token a sequence, in the common layouts, and
// give the bits of the general kernels. Their time is mostly latency, which grows with every
// instruction and parameter on the way.
#pragma once

#include "common/common.h"
#include "common/sequence.h"
#include "params.h"

#define GRID_ROWS 32768 // sequences along the grid's y axis, before they go on along z

inline int sequence_index(Place at) {
    return int(at.group.z * GRID_ROWS + at.group.y);
}

// `Whole` says that the batch has no arrays, that outputs are wanted, and that the grid has no
// places to spare.
template <bool Whole>
inline Sequence decode_sequence(constant BatchParams &batch, const device int *offsets,
                                const device int *lengths, const device int *slots,
                                const device int *fresh, const device int *keep, Place at) {
    const int index = sequence_index(at);
    const Sequence row = {index, 0, 0, 1, 1, 1, index, false};
    if (Whole)
        return row;
    const Sequence spare = {0, 0, 0, 0, 0, 0, -1, false};
    if (index >= batch.sequences)
        return spare;
    return sequence_at(batch, offsets, lengths, slots, fresh, keep, index, int(at.lane));
}

inline long place_of(constant TokenSteps &steps, int token, int head) {
    return long(token) * steps.token + long(head) * steps.head;
}

// The tokens whose outputs are zero are numbered 0..gap_count.
inline int gap_count(Sequence sequence) {
    return sequence.end - sequence.begin - sequence.length;
}

inline int gap_token(Sequence sequence, int index) {
    const int t = sequence.begin + index;
    return sequence.row + (t < sequence.start ? t : t + sequence.length);
}

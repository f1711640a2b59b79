// Turns a batch into what the indexer's other kernels take: for each query, the slot of its keys,
// and the position that query 0 of its row would have. Shaders and CPU kernels both include this.
#pragma once

#include "common/sequence.h"
#include "params.h"

// Writes every `step`th query of sequence i, from the `lane`th on. Padding gets a start so low that
// it sees no key.
inline void list_rows(constant IndexerRowsParams &p, const device int *start_pos,
                      const device int *offsets, const device int *lengths, const device int *slots,
                      device int *starts, device int *sources, int i, int lane, int step) {
    // The batch has no `fresh` or `keep`, so any pointer serves for them.
    const Sequence own = sequence_at(p.batch, offsets, lengths, slots, slots, slots, i, lane);
    const int start = p.start_pos.present ? start_pos[i * p.start_pos.stride[0]] : 2147483647;
    for (int token = own.begin + lane; token < own.end; token += step) {
        const bool live = start >= 0 && token >= own.start && token < own.start + own.length;
        const long index = long(own.row) * p.batch.tokens + token;
        starts[index] = !live ? -2147483647 : p.start_pos.present ? start - own.start : start;
        sources[index] = live ? own.slot : -1;
    }
}

// Gives each query of a batch its start and its slot: see rows.h.
#include "common/common.h"
#include "rows.h"

// A SIMD group takes a sequence.
KERNEL void indexer_rows(constant IndexerRowsParams &p, const device int *start_pos,
                         const device int *offsets, const device int *lengths,
                         const device int *slots, device int *starts, device int *sources,
                         Place at) {
    list_rows(p, start_pos, offsets, lengths, slots, starts, sources, int(at.group.x), int(at.lane),
              32);
}

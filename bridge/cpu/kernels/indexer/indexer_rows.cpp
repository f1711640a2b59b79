// Gives each query of a batch its start and its slot: see shaders/indexer/rows.h.
#include "indexer/params.h"

#include "indexer/rows.h"

mrt_status run(Cpu, const IndexerRowsParams &p, const int32_t *start_pos, const int32_t *offsets,
               const int32_t *lengths, const int32_t *slots, int32_t *starts, int32_t *sources) {
    for (int i = 0; i < p.batch.sequences; ++i)
        list_rows(p, start_pos, offsets, lengths, slots, starts, sources, i, 0, 1);
    return MRT_OK;
}

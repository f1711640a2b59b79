#include "decoding/params.h"

#include "decoding/advance.h"

mrt_status run(Cpu, const AdvanceParams &p, int *lanes, const int *tokens, const int *stops,
               const int *advice, int *counts, const int *notes, int *reports) {
    for (int index = 0; index < p.count; ++index)
        advance_lane(p, lanes, tokens, stops, advice, counts, notes, reports, index);
    return MRT_OK;
}

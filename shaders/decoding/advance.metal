#include "common/common.h"

#include "advance.h"

KERNEL void advance_lanes(constant AdvanceParams &p, device int *lanes, const device int *tokens,
                          const device int *stops, const device int *advice, device int *counts,
                          const device int *notes, device int *reports, Place at) {
    const int index = int(at.group.x * at.threads + at.index);
    if (index < p.count)
        advance_lane(p, lanes, tokens, stops, advice, counts, notes, reports, index);
}

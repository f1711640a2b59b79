// Which keys a query sees, where they lie, and where their scores go. Grids have the batch on z.
#pragma once

#include "common/order_key.h"
#include "params.h"
#include "topk/visible.h"

// What the queries of one sequence share.
struct Source {
    int start, slot;
};

inline Source source_of(constant IndexerParams &p, const device int *start_pos,
                        const device int *sources, int query, Place at) {
    const long index = at.group.z * p.start_pos.stride[0] + query * p.start_pos.stride[1];
    return {p.start_pos.present ? start_pos[index] : 0,
            p.sources.present ? sources[index] : int(at.group.z)};
}

inline int visible_keys(constant IndexerParams &p, int start, int query) {
    return p.start_pos.present ? visible_length(start, p.first_query + query, p.ratio, p.length)
                               : p.length;
}

// The position in `keys` of a key's first element, or -1 if it has no page.
inline long key_position(constant IndexerParams &p, const device int *page_table, int slot,
                         int key) {
    if (!p.page_table.present)
        return slot * p.keys.stride[0] + key * p.keys.stride[1];
    const uint entry = uint(key) / uint(p.page_size), row = uint(key) - entry * uint(p.page_size);
    const int page = page_table[slot * p.page_table.stride[0] + entry * p.page_table.stride[1]];
    return page >= 0 && page < p.pool ? page * p.keys.stride[0] + row * p.keys.stride[1] : -1;
}

inline void store_score(constant IndexerParams &p, device float *result, int query, int key,
                        bool shown, float score, Place at) {
    const float dropped = p.selecting ? as_type<float>(NAN_BITS) : -INFINITY;
    result[at.group.z * p.result.stride[0] + query * p.result.stride[1] + key] =
        shown && isfinite(score) ? score : dropped;
}

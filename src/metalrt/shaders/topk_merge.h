// Merges the sorted lists that `topk_select` leaves for the parts of one row.
#pragma once

#include "order_key.h"

struct Ranked {
    float value; // -inf for padding
    int index;   // -1 for padding
};

// A whole SIMD group calls this with one row's lists, [parts, k], where parts and k are at most 32.
// Lane r gets the row's r-th best; lanes from k on get padding.
inline Ranked topk_merge(const device float *values, const device int *indices, uint parts, uint k,
                         uint lane) {
    // Each lane offers the head of one list, and has already loaded what follows it.
    uint position = lane * k;
    const uint end = lane < parts ? position + k : 0u;
    uint head = position < end ? order_key(values[position]) : 0u;
    float next = position + 1u < end ? values[position + 1u] : as_type<float>(NAN_BITS);
    uint chosen = 0u, chosen_key = 0u;
    for (uint rank = 0u; rank < k; ++rank) {
        const uint best = simd_max(head);
        const uint winner = simd_min(head == best ? position : 0xffffffffu);
        if (lane == rank) {
            chosen = winner;
            chosen_key = best;
        }
        if (position == winner && position < end && head == best) {
            head = order_key(next);
            ++position;
            next = position + 1u < end ? values[position + 1u] : as_type<float>(NAN_BITS);
        }
    }
    Ranked result = {-INFINITY, -1};
    if (chosen_key >= LOWEST_KEY) {
        result.value = values[chosen];
        result.index = indices[chosen];
    }
    return result;
}

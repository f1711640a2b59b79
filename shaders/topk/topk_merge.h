// Merges the sorted lists that `topk_select` leaves for the parts of one row.
#pragma once

#include "common/order_key.h"

#define MERGE_WINDOW 16u

struct Ranked {
    float value; // -inf for padding
    int index;   // -1 for padding
};

// A whole SIMD group calls this with one row's lists, [parts, k], where parts and k are at most 32.
// Lane r gets the row's r-th best; lanes from k on get padding.
inline Ranked topk_merge(const device float *values, const device int *indices, uint parts, uint k,
                         uint lane) {
    uint position = lane * k, chosen = lane;
    uint chosen_key = parts == 1u && lane < k ? order_key(values[lane]) : 0u;
    const uint end = lane < parts ? position + k : 0u;
    for (uint first = 0u; parts > 1u && first < k; first += MERGE_WINDOW) {
        // Each lane offers the head of one list, from registers, so that no round waits for memory.
        uint window[MERGE_WINDOW];
        UNROLL for (uint i = 0u; i < MERGE_WINDOW; ++i) window[i] =
            as_type<uint>(values[min(position + i, parts * k - 1u)]);
        UNROLL for (uint i = 0u; i < MERGE_WINDOW; ++i) window[i] =
            position + i < end ? key_of_bits(window[i]) : 0u;
        UNROLL for (uint round = 0u; round < MERGE_WINDOW; ++round) {
            if (first + round >= k)
                break;
            const uint best = simd_max(window[0]);
            const uint offer = window[0] == best ? position : 0xffffffffu;
            const uint winner = simd_min(offer);
            chosen = lane == first + round ? winner : chosen;
            chosen_key = lane == first + round ? best : chosen_key;
            position += offer == winner ? 1u : 0u;
            UNROLL for (uint i = 0u; i + 1u < MERGE_WINDOW; ++i) window[i] =
                offer == winner ? window[i + 1u] : window[i];
        }
    }
    Ranked result = {-INFINITY, -1};
    if (chosen_key >= LOWEST_KEY) {
        result.value = values[chosen];
        result.index = indices[chosen];
    }
    return result;
}

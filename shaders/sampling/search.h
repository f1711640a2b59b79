// A search by running sum, with a whole threadgroup of DRAW_THREADS.
#pragma once

#include "common/common.h"
#include "params.h"

enum SearchSizes { DRAW_SIMDS = DRAW_THREADS / 32 };

struct SearchShared {
    float sums[DRAW_SIMDS];
    uint ranks[DRAW_SIMDS];
    float rests[DRAW_SIMDS];
};

// A search for the first item whose running sum exceeds a target, or else the last item with mass.
// The least rank wins: 2 * index for the former, and ~(2 * index) otherwise.
struct Search {
    float rest; // of the target, past the blocks offered so far
    uint rank;
    float rest_at_rank;
};

inline Search begin_search(float target) {
    return {target, 0xffffffffu, 0.0f};
}

// Offers a block of items, two adjacent ones from each thread. A barrier must come between calls.
inline void offer(thread Search &search, int index, float2 mass, threadgroup SearchShared &shared,
                  Place at) {
    const float before = simd_prefix_exclusive_sum(mass.x + mass.y);
    if (at.lane == 31)
        shared.sums[at.simd] = before + (mass.x + mass.y);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    float earlier = 0.0f, whole = 0.0f;
    UNROLL for (uint part = 0; part < uint(DRAW_SIMDS); ++part) {
        earlier = part == at.simd ? whole : earlier;
        whole += shared.sums[part];
    }
    float rest = search.rest - (earlier + before);
    search.rest -= whole;
    UNROLL for (int item = 0; item < 2; ++item) {
        const float own = item ? mass.y : mass.x;
        const uint place = 2 * uint(index + item);
        const uint rank = own > rest ? place : ~place;
        if (own > 0.0f && rank <= search.rank) {
            search.rank = rank;
            search.rest_at_rank = own > rest ? rest : INFINITY;
        }
        rest -= own;
    }
}

struct Pick {
    int index;
    float rest; // of the target, past the mass of the items before; infinite if none exceeded it
};

inline Pick end_search(Search search, threadgroup SearchShared &shared, Place at) {
    const uint least = simd_min(search.rank);
    const float rest = simd_max(search.rank == least ? search.rest_at_rank : 0.0f);
    if (at.lane == 0) {
        shared.ranks[at.simd] = least;
        shared.rests[at.simd] = rest;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint part = at.lane % uint(DRAW_SIMDS);
    const uint rank = simd_min(shared.ranks[part]);
    return {int((rank & 1u ? ~rank : rank) / 2),
            simd_max(shared.ranks[part] == rank ? shared.rests[part] : 0.0f)};
}

// Draws a token, with a whole threadgroup: a segment by running sum, and then a token inside it.
#pragma once

#include "row.h"
#include "search.h"

// Masses are relative to the weight of `best`. A token has its weight, unless it is listed.
struct Distribution {
    float best, total;
    int width;  // how many lanes of a SIMD group may list a token
    int listed; // this lane's, or -1; no token is listed twice
    float mass; // of that token
};

// Each thread brings the item (a segment or a token) that its listed token lies in, and its mass,
// and gets the listed masses in items `index` and `index + 1`: -1 where there are none.
inline float2 listed_masses(int item, float mass, int index, int width, Place at) {
    float2 sums = float2(-1.0f);
    if (!simd_any(uint(item - (index - 2 * int(at.lane))) < 64u))
        return sums;
    for (int first = 0; first < width; first += 8) {
        UNROLL for (int which = 0; which < 8; ++which) {
            const int where = simd_shuffle(item, ushort(first + which));
            const float share = simd_shuffle(mass, ushort(first + which));
            sums.x = where == index ? max(sums.x, 0.0f) + share : sums.x;
            sums.y = where == index + 1 ? max(sums.y, 0.0f) + share : sums.y;
        }
    }
    return sums;
}

inline int draw(constant SampleParams &p, Row row, Distribution from, float u,
                threadgroup SearchShared &shared, Place at) {
    const int last = p.segments - 1;
    Search search = begin_search(u < 1.0f ? u * from.total : INFINITY);
    for (int block = 0; block <= last; block += 2 * DRAW_THREADS) {
        if (block > 0)
            threadgroup_barrier(mem_flags::mem_threadgroup);
        const int index = block + 2 * int(at.index);
        const uint4 even = row.summaries[min(index, last)];
        const uint4 odd = row.summaries[min(index + 1, last)];
        const int segment = from.listed < 0 ? -1 : from.listed / SEGMENT;
        float2 masses = max(listed_masses(segment, from.mass, index, from.width, at), float2(0.0f));
        masses.x += index <= last ? segment_mass(even, from.best, row.sharpness) : 0.0f;
        masses.y += index < last ? segment_mass(odd, from.best, row.sharpness) : 0.0f;
        offer(search, index, masses, shared, at);
    }
    const Pick segment = end_search(search, shared, at);

    // Relative to the segment's best, as in the scan, so that some token here is sure to have mass.
    const int token = segment.index * SEGMENT + 2 * int(at.index);
    const uint even = fetch_logit(p, row, token), odd = fetch_logit(p, row, token + 1);
    const float top = key_score(row.summaries[segment.index].x);
    const float gain = 1.0f / max(weight_of(top, from.best, row.sharpness), LEAST_NORMAL);
    float2 masses = listed_masses(from.listed, from.mass * gain, token, from.width, at);
    if (masses.x < 0.0f && token < p.vocabulary)
        masses.x = token_weight(row, token, even, top);
    if (masses.y < 0.0f && token + 1 < p.vocabulary)
        masses.y = token_weight(row, token + 1, odd, top);
    search = begin_search(segment.rest * gain);
    offer(search, token, max(masses, float2(0.0f)), shared, at);
    return end_search(search, shared, at).index;
}

// Draws a round's last token, with a whole threadgroup: a segment by running sum, and then a token
// inside it.
#pragma once

#include "accept_round.h"

// The threadgroup has a SIMD group for each row of a wave, and so a thread for every two tokens of
// a segment.
enum SettleSizes { WAVE_ROWS = SEGMENT / 64 };

// The distribution to draw from. Masses are relative to the weight of `best`.
struct Distribution {
    float best, total;
    int candidates[MAX_CANDIDATES]; // each token at most once, and otherwise -1
    float masses[MAX_CANDIDATES];   // theirs; every other token has its weight
};

struct SearchShared {
    float sums[WAVE_ROWS];
    uint ranks[WAVE_ROWS];
    float rests[WAVE_ROWS];
};

// Where a row lies.
struct Source {
    const device uchar *logits;
    const device uint4 *summaries;
    long start; // of the row in `logits`
    float sharpness;
};

inline uint fetch_logit(constant AcceptParams &p, Source source, int token) {
    return fetch_any(is_token(p, token), source.logits, p.logits.dtype, source.start + token);
}

inline float other_mass(uint4 summary, float best, float sharpness) {
    return as_type<float>(summary.z) * weight_of(key_score(summary.x), best, sharpness);
}

// Each thread brings the item (a segment or a token) that one candidate lies in, and its mass, and
// gets the candidates' masses in items `index` and `index + 1`: -1 where there are none.
inline float2 listed_masses(int item, float mass, int index, int width, Place at) {
    float2 sums = float2(-1.0f);
    if (!simd_any(uint(item - (index - 2 * int(at.lane))) < 64u))
        return sums;
    for (int first = 0; first < width; first += 8) {
#pragma unroll
        for (int which = 0; which < 8; ++which) {
            const int where = simd_shuffle(item, ushort(first + which));
            const float share = simd_shuffle(mass, ushort(first + which));
            sums.x = where == index ? max(sums.x, 0.0f) + share : sums.x;
            sums.y = where == index + 1 ? max(sums.y, 0.0f) + share : sums.y;
        }
    }
    return sums;
}

// A search for the first item whose running sum exceeds a target, or else the last item with mass.
// The least rank wins: 2 * index for the former, and ~(2 * index) otherwise.
struct Search {
    float rest; // of the target, past the blocks offered so far
    uint rank;
    float rest_at_rank;
};

inline Search begin_search(float target) {
    const Search search = {target, 0xffffffffu, 0.0f};
    return search;
}

// Offers a block of items, two adjacent ones from each thread. A barrier must come between calls.
inline void offer(thread Search &search, int index, float2 mass, threadgroup SearchShared &shared,
                  Place at) {
    const float before = simd_prefix_exclusive_sum(mass.x + mass.y);
    if (at.lane == 31)
        shared.sums[at.simd] = before + (mass.x + mass.y);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    float earlier = 0.0f, whole = 0.0f;
#pragma unroll
    for (uint part = 0; part < uint(WAVE_ROWS); ++part) {
        earlier = part == at.simd ? whole : earlier;
        whole += shared.sums[part];
    }
    float rest = search.rest - (earlier + before);
    search.rest -= whole;
#pragma unroll
    for (int item = 0; item < 2; ++item) {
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
    float rest; // of the target, past the mass of the items before
};

inline Pick end_search(Search search, threadgroup SearchShared &shared, Place at) {
    const uint least = simd_min(search.rank);
    const float rest = simd_max(search.rank == least ? search.rest_at_rank : 0.0f);
    if (at.lane == 0) {
        shared.ranks[at.simd] = least;
        shared.rests[at.simd] = rest;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint part = at.lane % uint(WAVE_ROWS);
    const uint rank = simd_min(shared.ranks[part]);
    const Pick pick = {int((rank & 1u ? ~rank : rank) / 2),
                       simd_max(shared.ranks[part] == rank ? shared.rests[part] : 0.0f)};
    return pick;
}

inline int draw(constant AcceptParams &p, Source source, const threadgroup Distribution &row,
                float u, threadgroup SearchShared &shared, Place at) {
    const int candidate = row.candidates[at.lane], last = p.segments - 1;
    const float best = row.best, mass = row.masses[at.lane], sharpness = source.sharpness;

    Search search = begin_search(u < 1.0f ? u * row.total : INFINITY);
    for (int block = 0; block <= last; block += SEGMENT) {
        if (block > 0)
            threadgroup_barrier(mem_flags::mem_threadgroup);
        const int index = block + 2 * int(at.index);
        const uint4 even = source.summaries[min(index, last)];
        const uint4 odd = source.summaries[min(index + 1, last)];
        const int segment = candidate < 0 ? -1 : candidate / SEGMENT;
        float2 masses = max(listed_masses(segment, mass, index, p.width, at), float2(0.0f));
        masses.x += index <= last ? other_mass(even, best, sharpness) : 0.0f;
        masses.y += index < last ? other_mass(odd, best, sharpness) : 0.0f;
        offer(search, index, masses, shared, at);
    }
    const Pick segment = end_search(search, shared, at);

    // Relative to the segment's best, as in the scan, so that some token here is sure to have mass.
    const int token = segment.index * SEGMENT + 2 * int(at.index);
    const uint even = fetch_logit(p, source, token), odd = fetch_logit(p, source, token + 1);
    const float top = key_score(source.summaries[segment.index].x);
    const float gain = 1.0f / max(weight_of(top, best, sharpness), LEAST_NORMAL);
    float2 masses = listed_masses(candidate, mass * gain, token, p.width, at);
    if (masses.x < 0.0f && token < p.vocabulary)
        masses.x = weight_of(decode(even, p.logits.dtype), top, sharpness);
    if (masses.y < 0.0f && token + 1 < p.vocabulary)
        masses.y = weight_of(decode(odd, p.logits.dtype), top, sharpness);
    search = begin_search(segment.rest * gain);
    offer(search, token, max(masses, float2(0.0f)), shared, at);
    return end_search(search, shared, at).index;
}

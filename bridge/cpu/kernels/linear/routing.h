// Chooses each token's experts, and sorts the choices by expert.
#pragma once

#include "multiply.h"

namespace {

// A token's turn at an expert.
struct Visit {
    int32_t token, expert;
    float weight;
};

// Visits to one expert that are multiplied together.
struct Group {
    int32_t expert, first, count;
};

// Two tiles of the router's logits. Rounding x could change a choice, so a quantised router is
// widened to float32, in `widened`, and not x narrowed.
void router_logits(const WeightPart &router, const uint8_t *data, int pair, const Inputs &in,
                   float *widened, float *logits) {
    const TilePair packed(data, router, pair);
    if (is_dense(router.layout.codes))
        return multiply(router.layout, packed, in, logits);
    WeightPart wide = {};
    wide.layout.codes = CODES_F32, wide.tiles = 2;
    wide.tile_bytes = in.blocks * block_bytes(CODES_F32);
    for (int column = 0; column < PAIR; column += LANES) {
        const int row = TilePair::row(column);
        float *const to = widened + (column - row) * in.blocks * BLOCK + row;
        for (int block = 0; block < in.blocks; ++block)
            dequantize_block(router.layout, packed.tile(column), block, row,
                             to + block * BLOCK * TILE_ROWS);
    }
    multiply(wide.layout, TilePair(reinterpret_cast<uint8_t *>(widened), wide, 0), in, logits);
}

// Fills visits[k], best first, from logits that have room for a whole last vector.
void choose_experts(const float *logits, int experts, int k, bool normalize, int token,
                    Visit *visits) {
    int kept = 0;
    for (int expert = 0; expert < experts; ++expert) {
        const float logit = logits[expert];
        if (kept == k && !(logit > visits[k - 1].weight))
            continue;
        int at = kept < k ? kept++ : k - 1;
        for (; at > 0 && logit > visits[at - 1].weight; --at)
            visits[at] = visits[at - 1];
        visits[at] = {token, expert, logit};
    }

    const float best = visits[0].weight;
    F32 all = {};
    for (int first = 0; first < experts; first += LANES)
        all += select(first_lanes(experts - first), exp(load(logits + first) - best), F32{});
    float chosen = 0;
    for (int i = 0; i < k; ++i)
        chosen += visits[i].weight = exp(splat(visits[i].weight - best))[0];
    const float everything = reduce_sum(all);
    // A NaN logit, chosen or not, spoils every weight.
    const float total = normalize && everything == everything ? chosen : everything;
    for (int i = 0; i < k; ++i)
        visits[i].weight /= total;
}

// A counting sort, with `starts` [experts + 1] as its counters. Returns the number of groups.
int group_visits(const Visit *visits, int count, int experts, int32_t *starts, Visit *sorted,
                 Group *groups) {
    __builtin_memset(starts, 0, (experts + 1) * sizeof *starts);
    for (int i = 0; i < count; ++i)
        ++starts[visits[i].expert + 1];
    int made = 0;
    for (int expert = 0; expert < experts; ++expert) {
        const int end = starts[expert + 1] += starts[expert];
        for (int first = starts[expert]; first < end; first += CHUNK_ROWS)
            groups[made++] = {expert, first, min(CHUNK_ROWS, end - first)};
    }
    for (int i = 0; i < count; ++i)
        sorted[starts[visits[i].expert]++] = visits[i];
    return made;
}

} // namespace

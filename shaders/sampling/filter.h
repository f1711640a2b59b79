// Top-k, top-p and min-p of one copied row, with a whole threadgroup.
//
// Each keeps the tokens whose entries reach some cut. Histograms narrow down where it lies, so
// nothing is sorted, and a segment is read only if its best token is above the range's low end.
#pragma once

#include "row.h"
#include "search.h"

enum FilterSizes { BINS = 2 * DRAW_THREADS };
#define LEAST_FINITE (Entry(LOWEST_KEY + 1u) << 32)

// Weights are added up as integers of 40 fractional bits, in two words, because Metal has no float
// atomics in threadgroup memory. Such sums do not depend on the threads' order either.
#define HIGH_UNITS 256.0f
#define LOW_UNITS 4294967296.0f

struct FilterShared {
    atomic_uint counts[BINS], highs[BINS], lows[BINS];
    float totals[DRAW_SIMDS];
    SearchShared search;
};

inline Entry best_entry(uint4 summary) {
    return make_entry(summary.x, summary.y);
}

// A SIMD group's way through its share of the segments.
struct Walk {
    int block;
    uint pending; // a bit for each lane whose segment of the block is still to be visited
};

inline Walk begin_walk() {
    return {-DRAW_THREADS, 0u};
}

// Loads the next segment that has an entry of `low` or more, and returns which it is, or else -1.
inline int next_segment(thread Walk &walk, Row row, int segments, Entry low, thread float *x,
                        Place at) {
    while (walk.pending == 0u) {
        walk.block += DRAW_THREADS;
        if (walk.block >= segments)
            return -1;
        const int own = walk.block + int(at.lane * DRAW_SIMDS + at.simd);
        const bool reaches = own < segments && best_entry(row.summaries[own]) >= low;
        walk.pending = simd_or(reaches ? 1u << at.lane : 0u);
    }
    const int segment = walk.block + int(ctz(walk.pending) * DRAW_SIMDS + at.simd);
    walk.pending &= walk.pending - 1u;
    load_segment((const device float *)row.logits + (row.start + segment * SEGMENT), SEGMENT, true,
                 x, at);
    return segment;
}

// The entries low..high, in bins of 1 << shift, the best first.
struct Range {
    Entry low, high;
    uint shift;
};

inline Range range_of(Entry low, Entry high) {
    const Entry width = (high - low) / BINS;
    return {low, high,
            entry_key(width) != 0u ? 64u - clz(entry_key(width)) : 32u - clz(uint(width))};
}

// Counts a token, and returns its bin, or -1 if it is out of range.
inline int count_token(Range range, uint key, uint token, threadgroup FilterShared &shared) {
    const Entry entry = make_entry(key, token);
    if (key < entry_key(range.low) || entry < range.low || entry > range.high)
        return -1;
    const int bin = int((range.high - entry) >> range.shift);
    atomic_fetch_add_explicit(&shared.counts[bin], 1u, memory_order_relaxed);
    return bin;
}

inline void add_weight(int bin, float weight, threadgroup FilterShared &shared) {
    const uint whole = uint(weight * HIGH_UNITS);
    const uint low = uint((weight * HIGH_UNITS - float(whole)) * LOW_UNITS);
    const uint before = atomic_fetch_add_explicit(&shared.lows[bin], low, memory_order_relaxed);
    const uint high = whole + (before + low < low ? 1u : 0u);
    if (high != 0u)
        atomic_fetch_add_explicit(&shared.highs[bin], high, memory_order_relaxed);
}

enum Measure { SEGMENT_BESTS, TOKEN_COUNTS, TOKEN_WEIGHTS };

inline float bin_amount(uint bin, Measure measure, threadgroup FilterShared &shared) {
    if (measure != TOKEN_WEIGHTS)
        return float(atomic_load_explicit(&shared.counts[bin], memory_order_relaxed));
    const uint high = atomic_load_explicit(&shared.highs[bin], memory_order_relaxed);
    const uint low = atomic_load_explicit(&shared.lows[bin], memory_order_relaxed);
    return (float(high) + float(low) / LOW_UNITS) / HIGH_UNITS;
}

// Fills the histogram, and returns what this thread's two bins hold.
inline float2 fill_bins(Row row, int segments, float best, Range range, Measure measure,
                        threadgroup FilterShared &shared, Place at) {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint bin = at.index; bin < uint(BINS); bin += DRAW_THREADS) {
        atomic_store_explicit(&shared.counts[bin], 0u, memory_order_relaxed);
        atomic_store_explicit(&shared.highs[bin], 0u, memory_order_relaxed);
        atomic_store_explicit(&shared.lows[bin], 0u, memory_order_relaxed);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (measure == SEGMENT_BESTS) {
        for (int segment = int(at.index); segment < segments; segment += DRAW_THREADS)
            count_token(range, row.summaries[segment].x, row.summaries[segment].y, shared);
    } else {
        float x[32];
        Walk walk = begin_walk();
        for (int segment; (segment = next_segment(walk, row, segments, range.low, x, at)) >= 0;) {
            UNROLL for (int slot = 0; slot < 32; ++slot) {
                const uint token = uint(segment * SEGMENT + position_of(slot, at));
                const int bin = count_token(range, order_key(x[slot]), token, shared);
                if (bin >= 0 && measure == TOKEN_WEIGHTS)
                    add_weight(bin, weight_of(x[slot], best, row.sharpness), shared);
            }
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return float2(bin_amount(2 * at.index, measure, shared),
                  bin_amount(2 * at.index + 1, measure, shared));
}

inline float group_total(float2 amounts, threadgroup FilterShared &shared, Place at) {
    const float sum = simd_sum(amounts.x + amounts.y);
    if (at.lane == 0)
        shared.totals[at.simd] = sum;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return simd_sum(at.lane < uint(DRAW_SIMDS) ? shared.totals[at.lane] : 0.0f);
}

// The cut that keeps the fewest entries of low..top whose measure reaches `share` of `total`, or
// `low` if all of them do not. A total of 0 stands for that of all these entries.
inline Entry find_cut(Row row, int segments, Entry low, Entry top, Measure measure, float share,
                      float total, threadgroup FilterShared &shared, Place at) {
    Range range = range_of(low, top);
    float rest = -1.0f;
    for (;;) {
        const float2 amounts =
            fill_bins(row, segments, entry_score(top), range, measure, shared, at);
        if (rest < 0.0f) {
            // To reach an amount is to exceed the float before it.
            const float need = share * (total > 0.0f ? total : group_total(amounts, shared, at));
            rest = need > 0.0f ? as_type<float>(as_type<uint>(need) - 1u) : 0.0f;
        }
        Search search = begin_search(rest);
        offer(search, 2 * int(at.index), amounts, shared.search, at);
        const Pick pick = end_search(search, shared.search, at);
        if (!isfinite(pick.rest))
            return range.low;

        const Entry high = range.high - (Entry(pick.index) << range.shift);
        const Entry width = (Entry(1) << range.shift) - 1u;
        range = range_of(high - range.low > width ? high - width : range.low, high);
        rest = pick.rest;
        const float count = bin_amount(uint(pick.index), TOKEN_COUNTS, shared);
        if (count <= 1.0f || (measure != TOKEN_WEIGHTS && count <= rest + 1.0f))
            return range.low;
    }
}

// The cut that keeps the tokens of at least this weight, relative to the best, which is `top`.
inline Entry cut_at_weight(Row row, Entry top, float weight) {
    const Entry cut = Entry(order_key(entry_score(top) + log2(weight) / row.sharpness)) << 32;
    return weight > 0.0f ? larger(cut < top ? cut : top, LEAST_FINITE) : LEAST_FINITE;
}

inline Entry filters_cut(constant SampleParams &p, Settings settings, Row row, Entry top,
                         threadgroup FilterShared &shared, Place at) {
    const Entry min_p_cut = cut_at_weight(row, top, settings.min_p);
    Entry cut = LEAST_FINITE;
    float total = 0.0f;
    if (settings.top_k == 0 && settings.top_p < 1.0f) {
        // Tokens this light cannot make up the share that top-p drops, however many they are.
        total = simd_sum(share_of_mass(row, p.segments, entry_score(top), at));
        const float light = (1.0f - settings.top_p) * total / float(p.vocabulary);
        cut = larger(min_p_cut, cut_at_weight(row, top, light));
    }
    // The k best of the segments' bests bound top-k from below, and so spare the other segments.
    for (int step = SEGMENT_BESTS; step <= TOKEN_WEIGHTS; ++step) {
        const bool weighed = step == TOKEN_WEIGHTS;
        if (weighed ? settings.top_p < 1.0f : settings.top_k > 0)
            cut = find_cut(row, p.segments, cut, top, Measure(step),
                           weighed ? settings.top_p : float(settings.top_k), weighed ? total : 1.0f,
                           shared, at);
    }
    return larger(cut, min_p_cut);
}

// Summarises into `kept` what the filters leave of a row whose best logit is finite, and returns
// their cut. Each thread brings one token to leave out of the sums, or -1.
inline Entry filter_row(constant SampleParams &p, Settings settings, Row row, uint2 best,
                        int listed, device uint4 *kept, threadgroup FilterShared &shared,
                        Place at) {
    const Entry cut = filters_cut(p, settings, row, make_entry(best.x, best.y), shared, at);
    for (int segment = int(at.index); segment < p.segments; segment += DRAW_THREADS) {
        if (best_entry(row.summaries[segment]) < cut)
            kept[segment] = uint4(LOWEST_KEY, 0u, 0u, 1u);
    }
    float x[32];
    Walk walk = begin_walk();
    for (int segment; (segment = next_segment(walk, row, p.segments, cut, x, at)) >= 0;) {
        uint4 summary = row.summaries[segment];
        uint skipped = slots_at(listed - segment * SEGMENT, at);
        UNROLL for (int slot = 0; slot < 32; ++slot) {
            const uint token = uint(segment * SEGMENT + position_of(slot, at));
            skipped |= make_entry(order_key(x[slot]), token) < cut ? 1u << slot : 0u;
        }
        summary.z = as_type<uint>(mass_of(x, skipped, key_score(summary.x), row.sharpness));
        if (at.lane == 0)
            kept[segment] = summary;
    }
    return cut;
}

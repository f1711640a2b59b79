// Finding the k-th best of a threadgroup's entries, by histograms.
#pragma once

#include "common/order_key.h"

#define TOPK_THREADS 512u
#define TOPK_SIMDS 16u

// A score's key above the complement of its index: of two entries the larger ranks first, and no
// two are equal.
typedef ulong Entry;
#define LOWEST_ENTRY (Entry(LOWEST_KEY) << 32)

inline Entry make_entry(uint key, uint index) {
    return (Entry(key) << 32) | Entry(~index);
}
inline uint entry_key(Entry entry) {
    return uint(entry >> 32);
}
inline uint entry_index(Entry entry) {
    return ~uint(entry);
}
inline float entry_score(Entry entry) {
    return key_score(entry_key(entry));
}
inline Entry larger(Entry a, Entry b) {
    return a > b ? a : b;
}

// SIMD-group functions take no 64-bit type.
inline Entry simd_largest(Entry entry) {
    const uint key = simd_max(entry_key(entry));
    return (Entry(key) << 32) | Entry(simd_max(entry_key(entry) == key ? uint(entry) : 0u));
}

struct BinMemory {
    atomic_uint bins[TOPK_THREADS];
    Entry highs[TOPK_SIMDS], lows[TOPK_SIMDS]; // lows are complemented
    uint sums[TOPK_SIMDS], crowds[TOPK_SIMDS];
    uint bin, before, through;
};

// A source gives each thread some entries, with zeros where it has none. These are in registers.
template <uint Count>
struct HeldEntries {
    Entry entries[Count];
};
template <uint Count>
inline uint source_steps(thread const HeldEntries<Count> &) {
    return Count;
}
template <uint Count>
inline Entry source_entry(thread const HeldEntries<Count> &source, uint step) {
    return source.entries[step];
}

// One bin for each thread, the best entries first.
struct Histogram {
    Entry low, high;      // the entries' extremes; high < low if there are none
    uint shift;           // a bin is 1 << shift entries wide,
    float scale;          // unless this is not zero: then 1 / scale scores
    uint before, through; // entries in the earlier bins, and in those and this thread's
};

inline uint bin_of(Histogram histogram, Entry entry) {
    if (histogram.scale != 0.0f)
        return uint((entry_score(histogram.high) - entry_score(entry)) * histogram.scale);
    return uint((histogram.high - entry) >> histogram.shift);
}

// Counts the entries in low..high. The bins cover just the range that those span, so that clustered
// and equal scores spread over them too. Keys are logarithmic, and a range that reaches down to
// zero spends most of them near it: `by_score` then allows bins of equal width in scores instead.
template <typename Source>
inline Histogram count_bins(thread const Source &source, Entry low, Entry high, bool by_score,
                            threadgroup BinMemory &memory, Place at) {
    Entry most = 0, least = 0;
    for (uint step = 0u; step < source_steps(source); ++step) {
        const Entry entry = source_entry(source, step);
        if (entry >= low && entry <= high) {
            most = larger(most, entry);
            least = larger(least, ~entry);
        }
    }
    most = simd_largest(most);
    least = simd_largest(least);
    if (at.lane == 0u) {
        memory.highs[at.simd] = most;
        memory.lows[at.simd] = least;
    }
    atomic_store_explicit(&memory.bins[at.index], 0u, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Histogram histogram;
    histogram.high = simd_largest(memory.highs[at.lane % TOPK_SIMDS]);
    histogram.low = ~simd_largest(memory.lows[at.lane % TOPK_SIMDS]);
    const Entry width = (histogram.high - histogram.low) / TOPK_THREADS;
    histogram.shift = entry_key(width) != 0u ? 64u - clz(entry_key(width)) : 32u - clz(uint(width));
    const float bottom = entry_score(histogram.low), span = entry_score(histogram.high) - bottom;
    const bool linear = by_score && bottom <= 0.0f && span > 1e-30f && span < 1e30f;
    histogram.scale = linear ? float(TOPK_THREADS - 1u) / span : 0.0f;
    histogram.before = histogram.through = 0u;
    for (uint step = 0u; step < source_steps(source); ++step) {
        const Entry entry = source_entry(source, step);
        if (entry >= low && entry <= high)
            atomic_fetch_add_explicit(&memory.bins[bin_of(histogram, entry)], 1u,
                                      memory_order_relaxed);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const uint count = atomic_load_explicit(&memory.bins[at.index], memory_order_relaxed);
    const uint within = simd_prefix_inclusive_sum(count);
    if (at.lane == 31u)
        memory.sums[at.simd] = within;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    histogram.through = within + simd_sum(at.lane < at.simd ? memory.sums[at.lane] : 0u);
    histogram.before = histogram.through - count;
    return histogram;
}

// A floor that at least `need` of the entries reach, and at most `need + slack`; or LOWEST_ENTRY if
// they are too few. Each round narrows the search to one bin, and one round is usually enough.
template <typename Source>
inline Entry find_floor(thread const Source &source, uint need, uint slack,
                        threadgroup BinMemory &memory, Place at) {
    Entry low = LOWEST_ENTRY, high = ~Entry(0);
    for (;;) {
        const Histogram histogram = count_bins(source, low, high, false, memory, at);
        if (histogram.before < need &&
            (histogram.through >= need || at.index == TOPK_THREADS - 1u)) {
            memory.bin = at.index;
            memory.before = histogram.before;
            memory.through = histogram.through;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (memory.through < need)
            return LOWEST_ENTRY;

        high = histogram.high - (Entry(memory.bin) << histogram.shift);
        const Entry width = (Entry(1) << histogram.shift) - 1u;
        low = high - histogram.low > width ? high - width : histogram.low;
        if (memory.through - need <= slack)
            return low;
        need -= memory.before;
    }
}

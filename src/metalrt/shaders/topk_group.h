// Selecting and sorting within one threadgroup.
#pragma once

#include "order_key.h"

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
inline Entry larger(Entry a, Entry b) {
    return a > b ? a : b;
}

// SIMD-group functions take no 64-bit type.
inline Entry simd_largest(Entry entry) {
    const uint key = simd_max(entry_key(entry));
    return (Entry(key) << 32) | Entry(simd_max(entry_key(entry) == key ? uint(entry) : 0u));
}

// What the search for a floor needs.
struct FloorMemory {
    atomic_uint bins[TOPK_THREADS];
    Entry highs[TOPK_SIMDS], lows[TOPK_SIMDS]; // lows are complemented
    uint sums[TOPK_SIMDS];
    uint bin, before, through;
};

// Entries in registers, as a source for `find_floor`.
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

// A floor that at least `need` of the threadgroup's entries reach, and at most `need + slack`; or
// LOWEST_ENTRY if they are too few. Each round spreads a histogram over just the range that the
// remaining entries span, so clustered and equal scores take about as few rounds as any.
template <typename Source>
inline Entry find_floor(thread const Source &source, uint need, uint slack,
                        threadgroup FloorMemory &memory, Place at) {
    Entry low = LOWEST_ENTRY, high = ~Entry(0);
    for (;;) {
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
        high = simd_largest(memory.highs[at.lane % TOPK_SIMDS]);
        low = ~simd_largest(memory.lows[at.lane % TOPK_SIMDS]);
        if (high < low)
            return LOWEST_ENTRY;

        const Entry range = (high - low) / TOPK_THREADS;
        const uint shift = entry_key(range) ? 64u - clz(entry_key(range)) : 32u - clz(uint(range));
        for (uint step = 0u; step < source_steps(source); ++step) {
            const Entry entry = source_entry(source, step);
            if (entry >= low && entry <= high)
                atomic_fetch_add_explicit(&memory.bins[uint((high - entry) >> shift)], 1u,
                                          memory_order_relaxed);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        const uint count = atomic_load_explicit(&memory.bins[at.index], memory_order_relaxed);
        uint through = simd_prefix_inclusive_sum(count);
        if (at.lane == 31u)
            memory.sums[at.simd] = through;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        through += simd_sum(at.lane < at.simd ? memory.sums[at.lane] : 0u);
        if (through - count < need && (through >= need || at.index == TOPK_THREADS - 1u)) {
            memory.bin = at.index;
            memory.before = through - count;
            memory.through = through;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (memory.through < need)
            return LOWEST_ENTRY;

        high -= Entry(memory.bin) << shift;
        const Entry width = (Entry(1) << shift) - 1u;
        low = high - low > width ? high - width : low;
        if (memory.through - need <= slack)
            return low;
        need -= memory.before;
    }
}

// Sorts up to Held * TOPK_THREADS entries in descending order, in a time that depends on their
// count alone. Entry i must have been written by thread i % TOPK_THREADS, with zeros after the last
// up to a multiple of 32. Ends with a barrier.
template <uint Held>
inline void sort_entries(threadgroup Entry *entries, uint count, Place at) {
    // Runs of 32: an entry's place is the number of larger ones.
    for (uint run = at.simd * 32u; run < count; run += TOPK_THREADS) {
        simdgroup_barrier(mem_flags::mem_threadgroup);
        const Entry mine = entries[run + at.lane];
        uint place = run;
#pragma unroll
        for (uint other = 0u; other < 32u; ++other)
            place += entries[run + other] > mine ? 1u : 0u;
        simdgroup_barrier(mem_flags::mem_threadgroup);
        if (run + at.lane < count)
            entries[place] = mine;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Pairs of runs: add the number of larger entries in the other run, found by bisection.
    for (uint width = 32u; width < count; width *= 2u) {
        Entry mine[Held];
        uint place[Held];
#pragma unroll
        for (uint held = 0u; held < Held; ++held) {
            const uint slot = held * TOPK_THREADS + at.index;
            if (slot < count) {
                mine[held] = entries[slot];
                const uint other = (slot & ~(width - 1u)) ^ width;
                uint passed = other;
                for (uint step = width / 2u; step > 0u; step /= 2u) {
                    const uint probe = passed + step - 1u;
                    if (probe < count && entries[probe] > mine[held])
                        passed += step;
                }
                if (passed < count && entries[passed] > mine[held])
                    ++passed;
                place[held] = (slot & ~width) + passed - other;
            }
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
        for (uint held = 0u; held < Held; ++held)
            if (held * TOPK_THREADS + at.index < count)
                entries[place[held]] = mine[held];
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
}

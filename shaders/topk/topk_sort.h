// Sorting a threadgroup's entries, best first, from its registers into threadgroup memory.
#pragma once

#include "topk_group.h"

#define CROWDED 96u // more entries than this take too long to rank against each other

// Where an entry belongs, if entries[begin..end) are those that may lie on either side of it.
inline uint place_among(Entry entry, const threadgroup Entry *entries, uint begin, uint end) {
    uint place = begin;
#pragma unroll 4
    for (uint other = begin; other < end; ++other)
        place += entries[other] > entry ? 1u : 0u;
    return place;
}

// Merges two neighbouring runs of `length`, and keeps the Held entries from `skip` on. Bisection
// finds how many of the skipped ones each run holds (Odeh et al., "Merge Path").
template <uint Held>
inline void merge_share(const threadgroup Entry *runs, uint length, uint skip,
                        thread HeldEntries<Held> &held) {
    uint a = skip > length ? skip - length : 0u;
    for (uint most = min(skip, length); a < most;) {
        const uint middle = (a + most) / 2u;
        if (runs[middle] > runs[length + skip - 1u - middle])
            a = middle + 1u;
        else
            most = middle;
    }
    uint b = length + skip - a;
    Entry first = a < length ? runs[a] : Entry(0), second = b < 2u * length ? runs[b] : Entry(0);
    UNROLL for (uint i = 0u; i < Held; ++i) {
        const bool from_first = first > second;
        held.entries[i] = from_first ? first : second;
        a += from_first ? 1u : 0u;
        b += from_first ? 0u : 1u;
        const bool more = from_first ? a < length : b < 2u * length;
        const Entry next = more ? runs[from_first ? a : b] : Entry(0);
        first = from_first ? next : first;
        second = from_first ? second : next;
    }
}

// Its time depends on the count alone.
template <uint Held>
inline void merge_sort(thread HeldEntries<Held> &held, uint count, threadgroup Entry *entries,
                       Place at) {
    // Pack the entries into the first threads, so that the others can rest.
    UNROLL for (uint i = 0u; i < Held; ++i) entries[i * TOPK_THREADS + at.index] = held.entries[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint i = 0u; i < Held; ++i) held.entries[i] = entries[at.index * Held + i];
    UNROLL for (uint pass = 0u; pass < Held; ++pass) {
        UNROLL for (uint i = 0u; i + 1u < Held; ++i) {
            const Entry a = held.entries[i], b = held.entries[i + 1u];
            if ((i + pass) % 2u == 0u && b > a) {
                held.entries[i] = b;
                held.entries[i + 1u] = a;
            }
        }
    }
    for (uint threads = 1u;; threads *= 2u) { // that hold a sorted run between them
        UNROLL for (uint i = 0u; i < Held; ++i) entries[at.index * Held + i] = held.entries[i];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (threads * Held >= count)
            return;
        const uint first = at.index & ~(2u * threads - 1u);
        if (at.index * Held < count)
            merge_share(entries + first * Held, threads * Held, (at.index - first) * Held, held);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
}

// Deals the entries into their bins, and ranks each within its own. `memory.bins` has their starts.
template <uint Held>
inline void bin_sort(thread HeldEntries<Held> &held, Histogram histogram, uint count, uint k,
                     threadgroup Entry *entries, threadgroup BinMemory &memory, Place at) {
    UNROLL for (uint i = 0u; i < Held; ++i) {
        const Entry entry = held.entries[i];
        if (entry != 0u)
            entries[atomic_fetch_add_explicit(&memory.bins[bin_of(histogram, entry)], 1u,
                                              memory_order_relaxed)] = entry;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint places[Held];
    UNROLL for (uint i = 0u; i < Held; ++i) {
        places[i] = k;
        if (i * TOPK_THREADS + at.index < count) {
            held.entries[i] = entries[i * TOPK_THREADS + at.index];
            const uint bin = bin_of(histogram, held.entries[i]);
            const uint end = atomic_load_explicit(&memory.bins[bin], memory_order_relaxed);
            const uint begin =
                bin == 0u ? 0u : atomic_load_explicit(&memory.bins[bin - 1u], memory_order_relaxed);
            if (begin < k)
                places[i] = place_among(held.entries[i], entries, begin, end);
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (uint i = 0u; i < Held; ++i) if (places[i] < k) entries[places[i]] = held.entries[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Leaves the k best of `count` entries in order. Entry i is held by thread i % TOPK_THREADS, which
// alone may have been using entries[i]. Ends with a barrier.
template <uint Held>
inline void sort_entries(thread HeldEntries<Held> &held, uint count, uint k,
                         threadgroup Entry *entries, threadgroup BinMemory &memory, Place at) {
    if (count <= CROWDED) {
        entries[at.index] = held.entries[0];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        const uint place = at.index < count ? place_among(held.entries[0], entries, 0u, count) : k;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (place < k)
            entries[place] = held.entries[0];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        return;
    }
    const Histogram histogram = count_bins(held, LOWEST_ENTRY, ~Entry(0), true, memory, at);
    atomic_store_explicit(&memory.bins[at.index], histogram.before, memory_order_relaxed);
    const uint crowd = simd_max(histogram.before < k ? histogram.through - histogram.before : 0u);
    if (at.lane == 0u)
        memory.crowds[at.simd] = crowd;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd_max(memory.crowds[at.lane % TOPK_SIMDS]) <= CROWDED)
        bin_sort(held, histogram, count, k, entries, memory, at);
    else
        merge_sort(held, count, entries, at);
}

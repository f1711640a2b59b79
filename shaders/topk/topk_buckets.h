// One threadgroup's top-k of one row. It deals the scores into buckets and keeps the best of each.
// The k-th best of those is a floor that at least k scores reach, and seldom many more: it collects
// these, and sorts them.
#pragma once

#include "topk_row.h"
#include "topk_sort.h"

// Candidates per thread, for 1, 4 or 8 buckets per thread.
#define HELD(buckets) ((buckets) == 1 ? 2u : (buckets) == 4 ? 4u : 7u)

template <int Buckets>
struct TopkMemory {
    Entry entries[HELD(Buckets) * TOPK_THREADS];
    BinMemory search;
    Entry teams[32];
    Entry floor;
    atomic_uint count;
};

// Finds the best entry of each bucket, and leaves the row's last batch loaded. With one bucket a
// quad counts as its largest key at its last index, which is never above its best entry.
template <int Buckets>
inline void best_of_buckets(Row row, uint rounds, thread KeyBatch &batch,
                            thread HeldEntries<Buckets> &best) {
    uint keys[Buckets], quads[Buckets];
    UNROLL for (int b = 0; b < Buckets; ++b) {
        keys[b] = 0u;
        quads[b] = 0u;
    }
    for (uint first = 0u; first < rounds; first += BATCH_ROUNDS) {
        load_batch(row, first, batch);
        UNROLL for (uint i = 0u; i < BATCH_ROUNDS; ++i) {
            const uint4 four = batch.keys[i];
            UNROLL for (uint c = 0u; c < (Buckets == 1 ? 1u : 4u); ++c) {
                const uint key =
                    Buckets == 1 ? max(max(four.x, four.y), max(four.z, four.w)) : four[c];
                const uint b = (4u * i + c) % uint(Buckets);
                quads[b] = key > keys[b] ? quad_of(row, first + i) : quads[b];
                keys[b] = max(keys[b], key);
            }
        }
    }
    UNROLL for (int b = 0; b < Buckets; ++b) best.entries[b] =
        make_entry(keys[b], row.head + 4u * quads[b] + (Buckets == 1 ? 3u : uint(b) % 4u));
}

// For k up to 32, the threads with one lane number form a team, and 32 teams are few enough to rank
// directly.
template <int Buckets>
inline Entry floor_of_teams(Entry best, uint k, threadgroup TopkMemory<Buckets> &memory, Place at) {
    const uint pitch = TOPK_SIMDS + 1u;
    memory.entries[at.lane * pitch + at.simd] = best;
    if (at.index == 0u)
        memory.floor = LOWEST_ENTRY;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const Entry member = memory.entries[at.index / TOPK_SIMDS * pitch + at.index % TOPK_SIMDS];
    const Entry first = simd_largest(at.lane < TOPK_SIMDS ? member : Entry(0));
    const Entry second = simd_largest(at.lane < TOPK_SIMDS ? Entry(0) : member);
    const Entry mine = at.lane == 0u ? first : second;
    if (at.lane < 2u)
        memory.teams[2u * at.simd + at.lane] = mine;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const Entry other = memory.teams[at.lane];
    const uint ranks = simd_sum((other > first ? 1u : 0u) + (other > second ? 256u : 0u));
    if (at.lane < 2u && ((ranks >> (8u * at.lane)) & 255u) == k - 1u && mine >= LOWEST_ENTRY)
        memory.floor = mine;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return memory.floor;
}

// Notes a candidate's index. The count goes on past the room that there is.
template <int Buckets>
inline void note(threadgroup TopkMemory<Buckets> &memory, uint index) {
    const uint slot = atomic_fetch_add_explicit(&memory.count, 1u, memory_order_relaxed);
    if (slot < HELD(Buckets) * TOPK_THREADS)
        memory.entries[slot] = Entry(index);
}

// Notes every score that reaches the floor, and perhaps ties in the floor's own quad. It works
// backwards, starting from the batch that is still loaded.
template <int Buckets>
inline void collect_quads(Row row, uint rounds, thread KeyBatch &batch, Entry floor,
                          threadgroup TopkMemory<Buckets> &memory) {
    const uint key = entry_key(floor), last = entry_index(floor);
    const uint tied_quads = last < row.head ? 0u : (last - row.head) / 4u + 1u;
    for (uint end = (rounds + BATCH_ROUNDS - 1u) & ~(BATCH_ROUNDS - 1u); end > 0u;
         end -= BATCH_ROUNDS) {
        const uint first = end - BATCH_ROUNDS;
        if (end < rounds)
            load_batch(row, first, batch);
        uint hits = 0u;
        UNROLL for (uint i = 0u; i < BATCH_ROUNDS; ++i) {
            const uint bar = quad_of(row, first + i) < tied_quads ? key - 1u : key;
            UNROLL for (uint c = 0u; c < 4u; ++c) hits |=
                batch.keys[i][c] > bar ? 1u << (4u * i + c) : 0u;
        }
        for (; hits != 0u; hits &= hits - 1u) {
            const uint hit = ctz(hits);
            note(memory, row.head + 4u * quad_of(row, first + hit / 4u) + hit % 4u);
        }
    }
}

// Leaves the row's k best in `memory.entries`, sorted. Returns how many it has, if fewer than k.
template <int Buckets>
inline uint select_entries(Row row, uint k, threadgroup TopkMemory<Buckets> &memory, Place at) {
    const uint room = HELD(Buckets) * TOPK_THREADS, slack = k / 16u + 8u;
    const uint rounds = (row.quads + TOPK_THREADS - 1u) / TOPK_THREADS;
    if (at.index == 0u)
        atomic_store_explicit(&memory.count, 0u, memory_order_relaxed);
    KeyBatch batch;
    HeldEntries<Buckets> best;
    best_of_buckets<Buckets>(row, rounds, batch, best);
    Entry floor = LOWEST_ENTRY;
    if (Buckets == 1)
        floor = floor_of_teams(best.entries[0], k, memory, at);
    else if (row.length > min(2u * k, room))
        floor = find_floor(best, k, slack, memory.search, at);
    else
        threadgroup_barrier(mem_flags::mem_threadgroup);
    // With a small k, few threads have any reason to read their scores again.
    if (Buckets > 1 || best.entries[0] >= floor)
        collect_quads(row, rounds, batch, floor, memory);
    const uint edge = at.index < row.head ? at.index : at.index + 4u * row.quads;
    if (edge < row.length && make_entry(row_key(row, edge), edge) >= floor)
        note(memory, edge);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    uint count = atomic_load_explicit(&memory.count, memory_order_relaxed);

    if (count > room) { // a few buckets hold most of the best, so search the row itself
        floor = find_floor(row, k, slack, memory.search, at);
        if (at.index == 0u)
            atomic_store_explicit(&memory.count, 0u, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint step = 0u; step < source_steps(row); ++step)
            if (source_entry(row, step) >= floor)
                note(memory, step * TOPK_THREADS + at.index);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        count = min(atomic_load_explicit(&memory.count, memory_order_relaxed), room);
    }

    HeldEntries<HELD(Buckets)> held;
    UNROLL for (uint i = 0u; i < HELD(Buckets); ++i) {
        held.entries[i] = 0u;
        if (i * TOPK_THREADS + at.index < count) {
            const uint index = uint(memory.entries[i * TOPK_THREADS + at.index]);
            held.entries[i] = make_entry(row_key(row, index), index);
        }
    }
    sort_entries(held, count, k, memory.entries, memory.search, at);
    return count;
}

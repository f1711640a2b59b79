// Reading one row of scores, of any float type and alignment, as keys.
#pragma once

#include "topk_group.h"

#define BATCH_ROUNDS 8u // a thread has this many loads in flight

// The body of a row is read in aligned quads: one per thread in each round.
struct Row {
    const device uchar *base;
    int dtype;
    uint length;
    uint head;  // elements before the first quad
    uint quads; // up to three more elements follow them
    uint index; // of this thread
};

// Alignment comes from the address itself, which a lazy framework does not know when it plans.
inline Row make_row(const device uchar *scores, int dtype, long start, uint length, Place at) {
    const uint size_bits = dtype == FLOAT32 ? 2u : 1u;
    const device uchar *base = scores + (start << size_bits);
    const uint skew = (uint(reinterpret_cast<ulong>(base)) >> size_bits) & 3u;
    const uint head = min((4u - skew) & 3u, length);
    return {base, dtype, length, head, (length - head) / 4u, at.index};
}

inline uint row_key(Row row, uint index) {
    return order_key(load_any(row.base, row.dtype, long(index)));
}

// The row as a source for `find_floor`.
inline uint source_steps(thread const Row &row) {
    return (row.length + TOPK_THREADS - 1u) / TOPK_THREADS;
}
inline Entry source_entry(thread const Row &row, uint step) {
    const uint index = step * TOPK_THREADS + row.index;
    return index < row.length ? make_entry(row_key(row, index), index) : Entry(0);
}

// This thread's quad. Rounds are rotated against each other, so that scores with a period of a
// power of two, as sorted lists laid end to end have, do not bring all their best to a few threads.
inline uint quad_of(Row row, uint round) {
    return round * TOPK_THREADS + (row.index + round * 201u) % TOPK_THREADS;
}

struct KeyBatch {
    uint4 keys[BATCH_ROUNDS]; // those of NaN past the last quad
};

inline uint4 keys_of_bits(uint4 bits) {
    return uint4(key_of_bits(bits.x), key_of_bits(bits.y), key_of_bits(bits.z),
                 key_of_bits(bits.w));
}

template <typename T>
inline void load_batch_of(Row row, uint first_round, thread KeyBatch &batch) {
    const device T *body = (const device T *)row.base + row.head;
    float4 scores[BATCH_ROUNDS];
    UNROLL for (uint i = 0u; i < BATCH_ROUNDS; ++i) {
        // Clamped, not skipped, so that no load waits behind a branch.
        scores[i] = load4(body + 4u * min(quad_of(row, first_round + i), row.quads - 1u));
    }
    UNROLL for (uint i = 0u; i < BATCH_ROUNDS; ++i) {
        batch.keys[i] = uint4(0u);
        if (quad_of(row, first_round + i) < row.quads)
            batch.keys[i] = keys_of_bits(as_type<uint4>(scores[i]));
    }
}

// The row must have a quad.
inline void load_batch(Row row, uint first_round, thread KeyBatch &batch) {
    if (row.dtype == FLOAT32)
        load_batch_of<float>(row, first_round, batch);
    else if (row.dtype == FLOAT16)
        load_batch_of<half>(row, first_round, batch);
    else
        load_batch_of<bf16>(row, first_round, batch);
}

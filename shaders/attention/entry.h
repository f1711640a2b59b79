// A token's query, key and value, from the call's arrays to what attention multiplies and stores.
//
// Loading is apart from the arithmetic, so that a kernel can start all its loads first.
#pragma once

#include "common/spans.h"
#include "head.h"

#define LOG2_E 1.44269504f

// A chunk, of which the compiler knows what `Dim` says.
template <int Dim>
inline Chunk known(Chunk chunk) {
    chunk.sparse = !USUAL && chunk.sparse;
    chunk.shifts = USUAL || chunk.shifts;
    return chunk;
}

template <int Dim>
struct Query {
    Head<Dim> x, gains;
};

template <int Dim>
inline Query<Dim> load_query(constant AttentionParams &p, const device uchar *q,
                             const device uchar *q_norm, int row, int token, int head, Place at) {
    return {load_head<Dim>(p, q, p.q, head_at(p.q, row, token, head), p.apart, at),
            load_head<Dim>(p, q_norm, p.q_norm, 0, p.apart, at)};
}

// It is scaled so that its scores are powers of 2.
template <int Dim>
inline Head<Dim> prepared(constant AttentionParams &p, Query<Dim> query, Rotations<Dim> by,
                          Place at) {
    return roped(p, query.x, p.q_norm, query.gains, by, p.scale * LOG2_E, at);
}

// The value has no pairs apart.
template <int Dim>
struct Entry {
    Head<Dim> key, gains, value;
};

template <int Dim>
inline Entry<Dim> load_entry(constant AttentionParams &p, const device uchar *k,
                             const device uchar *v, const device uchar *k_norm, int row, int token,
                             int kv_head, Place at) {
    return {load_head<Dim>(p, k, p.k, head_at(p.k, row, token, kv_head), p.apart, at),
            load_head<Dim>(p, k_norm, p.k_norm, 0, p.apart, at),
            load_head<Dim>(p, v, p.v, head_at(p.v, row, token, kv_head), 0, at)};
}

// As the caches are to hold it.
template <int Dim>
inline Entry<Dim> prepared(constant AttentionParams &p, Entry<Dim> entry, Rotations<Dim> by,
                           Place at) {
    entry.key = roped(p, entry.key, p.k_norm, entry.gains, by, 1.0f, at);
    if (p.v_norm)
        entry.value = scaled(entry.value, inverse_rms(p, entry.value));
    entry.key = rounded(entry.key, KEY_DTYPE);
    entry.value = rounded(entry.value, VALUE_DTYPE);
    return entry;
}

template <int Dim>
inline void store_entry(constant AttentionParams &p, device uchar *key_cache,
                        device uchar *value_cache, Entry<Dim> entry, Cell cell, int kv_head,
                        Place at) {
    if (cell.page < 0)
        return;
    store_head(p, key_cache, p.key_cache, head_at(p.key_cache, cell.page, cell.row, kv_head),
               p.apart, entry.key, at);
    store_head(p, value_cache, p.value_cache, head_at(p.value_cache, cell.page, cell.row, kv_head),
               0, entry.value, at);
}

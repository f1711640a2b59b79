// A token's query, key and value, from the call's arrays to what attention multiplies and stores.
//
// Loading is apart from the arithmetic, so that a kernel can start all its loads first.
#pragma once

#include "common/spans.h"
#include "head.h"

#define LOG2_E 1.44269504f

template <int Slices>
struct Query {
    Head<Slices> x, gains;
};

template <int Slices>
inline Query<Slices> load_query(constant AttentionParams &p, const device uchar *q,
                                const device uchar *q_norm, int row, int token, int head,
                                Place at) {
    const Query<Slices> query = {
        load_head<Slices>(p, q, p.q, head_at(p.q, row, token, head), p.apart, at),
        load_head<Slices>(p, q_norm, p.q_norm, 0, p.apart, at)};
    return query;
}

// It is scaled so that its scores are powers of 2.
template <int Slices>
inline Head<Slices> prepared(constant AttentionParams &p, Query<Slices> query,
                             Frequencies<Slices> frequencies, int position, Place at) {
    return roped(p, query.x, p.q_norm, query.gains, frequencies, position, p.scale * LOG2_E, at);
}

// The value has no pairs apart.
template <int Slices>
struct Entry {
    Head<Slices> key, gains, value;
};

template <int Slices>
inline Entry<Slices> load_entry(constant AttentionParams &p, const device uchar *k,
                                const device uchar *v, const device uchar *k_norm, int row,
                                int token, int kv_head, Place at) {
    const Entry<Slices> entry = {
        load_head<Slices>(p, k, p.k, head_at(p.k, row, token, kv_head), p.apart, at),
        load_head<Slices>(p, k_norm, p.k_norm, 0, p.apart, at),
        load_head<Slices>(p, v, p.v, head_at(p.v, row, token, kv_head), 0, at)};
    return entry;
}

// As the caches are to hold it.
template <int Slices>
inline Entry<Slices> prepared(constant AttentionParams &p, Entry<Slices> entry,
                              Frequencies<Slices> frequencies, int position, Place at) {
    entry.key = roped(p, entry.key, p.k_norm, entry.gains, frequencies, position, 1.0f, at);
    if (p.v_norm)
        entry.value = scaled(entry.value, inverse_rms(p, entry.value));
    entry.key = rounded(entry.key, p.key_cache.dtype);
    entry.value = rounded(entry.value, p.value_cache.dtype);
    return entry;
}

template <int Slices>
inline void store_entry(constant AttentionParams &p, device uchar *key_cache,
                        device uchar *value_cache, Entry<Slices> entry, Cell cell, int kv_head,
                        Place at) {
    if (cell.page < 0)
        return;
    store_head(p, key_cache, p.key_cache, head_at(p.key_cache, cell.page, cell.row, kv_head),
               p.apart, entry.key, at);
    store_head(p, value_cache, p.value_cache, head_at(p.value_cache, cell.page, cell.row, kv_head),
               0, entry.value, at);
}

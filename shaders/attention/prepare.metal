// Stores a call's keys and values in the caches, and prepares its queries for attention_tiles.
#include "entry.h"

// The grid is [spans of one token, heads]. A SIMD group takes one KV head, if there are k and v, or
// after those one query head, if there are `queries`.
template <int Slices>
KERNEL void attention_prepare(constant AttentionParams &p, const device uchar *q,
                              const device uchar *k, const device uchar *v,
                              const device float *frequencies, const device uchar *q_norm,
                              const device uchar *k_norm, const device int *start_pos,
                              const device int *page_table, const device int *offsets,
                              const device int *lengths, const device int *slots,
                              device uchar *stored_keys, device uchar *stored_values,
                              device uchar *queries, device uchar *zeroed, Place at) {
    const int job = int(at.group.y * (at.threads / 32u) + at.simd);
    const int head = job - (p.k.present ? p.kv_heads : 0);
    const Span span = span_at(p.batch, offsets, int(at.group.x), 1, p.batch.tokens, at);
    if (span.token >= p.batch.tokens || head >= (p.queries.present ? p.heads : 0))
        return;
    const Frequencies<Slices> own_frequencies = load_frequencies<Slices>(p, frequencies, at);
    const Chunk chunk =
        chunk_at(p, start_pos, offsets, lengths, slots, span.sequence, int(at.lane));
    const int position = chunk.start + span.first;
    const bool live = span.first >= 0 && span.first < chunk.tokens.length;
    if (head < 0) {
        Entry<Slices> entry = load_entry<Slices>(p, k, v, k_norm, span.row, span.token, job, at);
        if (live) {
            const Cell cell = cell_at(p, page_table, chunk, position, p.capacity);
            entry = prepared(p, entry, own_frequencies, position, at);
            store_entry(p, stored_keys, stored_values, entry, cell, job, at);
        }
        return;
    }
    const Query<Slices> query = load_query<Slices>(p, q, q_norm, span.row, span.token, head, at);
    if (live) {
        store_head(p, queries, p.queries, head_at(p.queries, span.row, span.token, head), p.apart,
                   rounded(prepared(p, query, own_frequencies, position, at), p.queries.dtype), at);
    } else if (p.direct && span.token < chunk.tokens.end) {
        // No attention_finish follows, to zero the results of padding.
        ROLLED for (int element = int(at.lane); element < p.dim; element += 32) {
            store_any(zeroed, FLOAT32, head_at(p.y, span.row, span.token, head) + element, 0.0f);
        }
    }
}

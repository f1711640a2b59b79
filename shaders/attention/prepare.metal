// Stores a call's keys and values in the caches, and prepares its queries for attention_tiles.
#include "entry.h"

// The grid is [spans of one token, heads]. A SIMD group takes one KV head, if there are k and v, or
// after those `share` query heads, if there are `queries`.
template <int Dim>
KERNEL void attention_prepare(constant AttentionParams &p, const device uchar *q,
                              const device uchar *k, const device uchar *v,
                              const device float *frequencies, const device uchar *q_norm,
                              const device uchar *k_norm, const device int *start_pos,
                              const device int *page_table, const device int *offsets,
                              const device int *lengths, const device int *slots,
                              device uchar *stored_keys, device uchar *stored_values,
                              device uchar *queries, device float *zeroed, Place at) {
    const int job = int(at.group.y * (at.threads / 32u) + at.simd);
    const int first = (job - (p.k.present ? p.kv_heads : 0)) * p.share;
    const Span span = span_at(p.batch, offsets, int(at.group.x), 1, p.batch.tokens, at);
    if (span.token >= p.batch.tokens || first >= (p.queries.present ? p.heads : 0))
        return;
    const Frequencies<Dim> own_frequencies = load_frequencies<Dim>(p, frequencies, at);
    Entry<Dim> entry;
    Query<Dim> query;
    if (first < 0)
        entry = load_entry<Dim>(p, k, v, k_norm, span.row, span.token, job, at);
    else
        query = load_query<Dim>(p, q, q_norm, span.row, span.token, first, at);
    const Chunk chunk =
        known<Dim>(chunk_at(p, start_pos, offsets, lengths, slots, span.sequence, int(at.lane)));
    const int position = chunk.start + span.first, end = min(first + p.share, p.heads);
    const bool live = span.first >= 0 && span.first < chunk.tokens.length;
    const Cell cell =
        unchecked_cell(p, page_table, chunk, max(position, 0), live && first < 0 ? p.capacity : 0);
    const Rotations<Dim> by = rotations_at(p, own_frequencies, position);
    if (live && first < 0) {
        entry = prepared(p, entry, by, at);
        store_entry(p, stored_keys, stored_values, entry, checked(p, cell), job, at);
    } else if (live) {
        ROLLED for (int head = first; head < end; ++head) {
            const long next = head_at(p.q, span.row, span.token, min(head + 1, end - 1));
            const Head<Dim> following = load_head<Dim>(p, q, p.q, next, p.apart, at);
            const Head<Dim> x = prepared(p, query, by, at);
            store_head(p, queries, p.queries, head_at(p.queries, span.row, span.token, head),
                       p.apart, rounded(x, KEY_DTYPE), at);
            query.x = following;
        }
    } else if (p.direct && first >= 0 && span.token < chunk.tokens.end) {
        // No attention_finish follows, to zero the results of padding.
        ROLLED for (int i = int(at.lane); i < (end - first) * p.dim; i += 32) {
            zeroed[head_at(p.y, span.row, span.token, first + i / p.dim) + i % p.dim] = 0.0f;
        }
    }
}

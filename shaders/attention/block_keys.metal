// Norms and turns an indexer's queries, and stores the key of each block that a token finishes.
#include "common/spans.h"
#include "head.h"

// The grid is [spans of one token, heads + 1]. A SIMD group takes a query head, or after those the
// key.
KERNEL void block_keys(constant AttentionParams &p, const device uchar *q, const device uchar *k,
                       const device float *frequencies, const device uchar *q_norm,
                       const device uchar *k_norm, const device int *start_pos,
                       const device int *page_table, const device int *offsets,
                       const device int *lengths, const device int *slots, device uchar *key_cache,
                       device uchar *y, Place at) {
    const int head = int(at.group.y * (at.threads / 32u) + at.simd);
    const Span span = span_at(p.batch, offsets, int(at.group.x), 1, p.batch.tokens, at);
    if (span.token >= p.batch.tokens || head > p.heads)
        return;
    const Frequencies<ONE_SLICE> own = load_frequencies<ONE_SLICE>(p, frequencies, at);
    const Chunk chunk =
        chunk_at(p, start_pos, offsets, lengths, slots, span.sequence, int(at.lane));
    const int position = chunk.start + span.first;
    const bool live = span.first >= 0 && span.first < chunk.tokens.length;
    if (head < p.heads && span.token < chunk.tokens.end) {
        Head<ONE_SLICE> x = {{{float4(0.0f), float4(0.0f)}}};
        if (live) {
            x = load_head<ONE_SLICE>(p, q, p.q, head_at(p.q, span.row, span.token, head), p.apart,
                                     at);
            const Head<ONE_SLICE> gains = load_head<ONE_SLICE>(p, q_norm, p.q_norm, 0, p.apart, at);
            x = rounded(roped(p, x, p.q_norm, gains, rotations_at(p, own, position), 1.0f, at),
                        p.y.dtype);
        }
        store_head(p, y, p.y, head_at(p.y, span.row, span.token, head), p.apart, x, at);
    } else if (live && (position + 1) % p.block_size == 0) {
        const Cell cell = cell_at(p, page_table, chunk, position / p.block_size, p.capacity);
        Head<ONE_SLICE> x =
            load_head<ONE_SLICE>(p, k, p.k, head_at(p.k, span.row, span.token, 0), p.apart, at);
        const Head<ONE_SLICE> gains = load_head<ONE_SLICE>(p, k_norm, p.k_norm, 0, p.apart, at);
        x = roped(p, x, p.k_norm, gains, rotations_at(p, own, position + 1 - p.block_size), 1.0f,
                  at);
        if (cell.page >= 0)
            store_head(p, key_cache, p.key_cache, head_at(p.key_cache, cell.page, cell.row, 0),
                       p.apart, rounded(x, p.key_cache.dtype), at);
    }
}

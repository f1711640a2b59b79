// Puts a call's keys and values in the caches.
#include "head.h"

// A SIMD group takes one KV head of one token. Each sequence has `max_tokens` threadgroups.
KERNEL void attention_store(constant AttentionParams &p, const device uchar *k,
                            const device uchar *v, const device float *frequencies,
                            const device uchar *k_norm, const device int *start_pos,
                            const device int *page_table, const device int *offsets,
                            const device int *lengths, const device int *slots,
                            device uchar *key_cache, device uchar *value_cache, Place at) {
    const int sequence = int(at.group.x / uint(p.batch.max_tokens));
    const int i = int(at.group.x) - sequence * p.batch.max_tokens;
    const int kv_head = int(at.group.y * (at.threads / 32u) + at.simd);
    const float4 own_frequencies = load_frequencies(p, frequencies, at);
    const Chunk chunk = chunk_at(p, start_pos, offsets, lengths, slots, sequence, int(at.lane));
    if (i < chunk.tokens.length && kv_head < p.kv_heads) {
        const Entry entry =
            entry_at(p, k, v, k_norm, page_table, own_frequencies, chunk, i, kv_head, at);
        store_entry(p, key_cache, value_cache, entry, kv_head, at);
    }
}

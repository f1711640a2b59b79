// Norms and turns an indexer's queries, and stores the key of each block that a token finishes.
#include "heads.h"

mrt_status run(Cpu cpu, const AttentionParams &p, const void *q, const void *k,
               const float *frequencies, const void *q_norm, const void *k_norm,
               const int32_t *start_pos, const int32_t *page_table, const int32_t *offsets,
               const int32_t *lengths, const int32_t *slots, void *key_cache, void *y) {
    const FlushSubnormals flush;
    const Attention call{p,      q,  k,          {}, {},        frequencies, q_norm,
                         k_norm, {}, page_table, {}, key_cache, {},          y};
    for (int n = 0; n < p.batch.sequences; ++n) {
        const Chunk chunk = chunk_at(p, start_pos, offsets, lengths, slots, n, 0);
        const Sequence &tokens = chunk.tokens;
        const int count = tokens.end - tokens.begin;
        parallel(cpu.threads_for(0.3 * count * p.heads * p.dim), count, [&](int64_t index, int) {
            const int token = tokens.begin + int(index), i = token - tokens.start;
            const int position = chunk.start + i;
            const bool live = i >= 0 && i < tokens.length;
            float x[SLICE] = {};
            Rotation by;
            call.rotation_at(position, by);
            for (int head = 0; head < p.heads; ++head) {
                if (live)
                    call.query(chunk, i, head, by, x);
                call.narrow(x, y, p.y, head_at(p.y, tokens.row, token, head));
            }
            if (!live || (position + 1) % p.block_size)
                return;
            const Cell cell = cell_at(p, page_table, chunk, position / p.block_size, p.capacity);
            call.rotation_at(position + 1 - p.block_size, by);
            call.widen(k, p.k, head_at(p.k, tokens.row, token, 0), x);
            call.rope(x, k_norm, p.k_norm.dtype, by);
            if (cell.page >= 0)
                call.narrow(x, key_cache, p.key_cache,
                            head_at(p.key_cache, cell.page, cell.row, 0));
        });
    }
    return MRT_OK;
}

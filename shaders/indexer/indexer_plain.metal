// The indexer's scores for keys too long to keep in registers: a SIMD group takes one at a time.
#include "common/tile.h"
#include "indexer_keys.h"

// The grid is [key groups, queries, batch].
KERNEL void indexer_scores_plain(constant IndexerParams &p, const device uchar *q,
                                 const device uchar *keys, const device uchar *weights,
                                 const device int *start_pos, const device int *sources,
                                 const device int *page_table, device float *result, Place at) {
    const int query = int(at.group.y);
    const Source source = source_of(p, start_pos, sources, query, at);
    const int visible = visible_keys(p, source.start, query);
    const long heads = at.group.z * p.q.stride[0] + query * p.q.stride[1];
    const long factors = at.group.z * p.weights.stride[0] + query * p.weights.stride[1];
    const uint simds = at.threads / 32u, end = uint(p.selecting ? visible : p.length);
    for (uint key = at.group.x * simds + at.simd; key < end; key += uint(p.key_groups) * simds) {
        const long position =
            int(key) < visible ? key_position(p, page_table, source.slot, int(key)) : -1;
        float score = 0.0f;
        for (int head = 0; head < p.heads && position >= 0; ++head) {
            float product = 0.0f;
            for (int d = int(at.lane); d < p.dim; d += 32)
                product = fma(load_any(q, p.q.dtype, heads + head * p.q.stride[2] + d),
                              load_any(keys, p.keys.dtype, position + d), product);
            score = fma(load_any(weights, p.weights.dtype, factors + head * p.weights.stride[2]),
                        tile_rectified(simd_sum(product)), score);
        }
        if (at.lane == 0u)
            store_score(p, result, query, int(key), position >= 0, score, at);
    }
}

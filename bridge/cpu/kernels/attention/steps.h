// Attention for decode steps and windows of drafts. Keys are read where they lie, with their
// elements across the lanes, by four query heads of one token at a time.
//
// Segments and blocks of keys start at fixed positions, and no two tokens share any arithmetic. So
// a row has the same bits alone, in a window, in any batch and on any number of threads.
#pragma once

#include "heads.h"

namespace {

constexpr int SEGMENT = 4 * BLOCK;     // the keys of a task
constexpr int QUAD = 4;                // query heads
constexpr int ABREAST = REGISTERS / 8; // keys, or vectors of a value, that a quad takes at a time
constexpr int QUADS = LANES / QUAD;    // in a vector, whose lane i belongs to head i % QUAD
constexpr int STATS = 2 * LANES;       // a quad's partial result: tops, totals, and then its sums

template <typename Combine>
MRT_INLINE F32 across_quads(F32 x, Combine combine) {
#if defined(MRT_ISA_AVX512)
    x = combine(x, permute(x, x, lane_index() ^ 8));
    return combine(x, permute(x, x, lane_index() ^ 4));
#elif defined(MRT_ISA_AVX2)
    return combine(x, shuffle<4, 5, 6, 7, 0, 1, 2, 3>(x, x));
#else
    return (void)combine, x;
#endif
}

// Lane QUAD * key + head is the sum of products[key][head], for QUADS keys.
MRT_INLINE F32 summed(F32 (*products)[QUAD]) {
    F32 x[QUADS];
    MRT_UNROLL
    for (int key = 0; key < QUADS; ++key) {
        transpose_quads(products[key]);
        x[key] = (products[key][0] + products[key][1]) + (products[key][2] + products[key][3]);
    }
#if defined(MRT_ISA_AVX512)
    transpose_blocks(x[0], x[1], x[2], x[3]);
    return (x[0] + x[1]) + (x[2] + x[3]);
#elif defined(MRT_ISA_AVX2)
    return shuffle<0, 1, 2, 3, 8, 9, 10, 11>(x[0], x[1]) +
           shuffle<4, 5, 6, 7, 12, 13, 14, 15>(x[0], x[1]);
#else
    return x[0];
#endif
}

// Where a block's heads are. The lists go on past its last with more that may be read.
struct Heads {
    const void *keys[BLOCK + ABREAST], *values[BLOCK + ABREAST];
};

// Adds `count` keys from `first` on to a quad's partial result, and fetches those of `next`.
template <typename T>
MRT_NOINLINE void add_keys(const float *queries, int64_t pitch, const Heads &heads, int first,
                           int count, const Heads &next, float *partial) {
    constexpr int LINE = 64 / sizeof(T);
    float weights[BLOCK * QUAD];
    F32 top = load(partial);
    for (int n = 0; n < count; n += ABREAST) {
        F32 products[ABREAST][QUAD] = {};
        for (int64_t line = 0; line < pitch; line += LINE) {
            MRT_UNROLL
            for (int key = 0; key < ABREAST; ++key)
                prefetch(uintptr_t(next.keys[n + key]) + line * sizeof(T));
            MRT_NO_UNROLL
            for (int64_t d = line; d < line + LINE; d += LANES) {
                F32 keys[ABREAST];
                MRT_UNROLL
                for (int key = 0; key < ABREAST; ++key)
                    keys[key] = load(static_cast<const T *>(heads.keys[first + n + key]) + d);
                MRT_UNROLL
                for (int head = 0; head < QUAD; ++head) {
                    const F32 query = in_register(load(queries + head * pitch + d));
                    MRT_UNROLL
                    for (int key = 0; key < ABREAST; ++key)
                        products[key][head] = mul_add(query, keys[key], products[key][head]);
                }
            }
        }
        MRT_UNROLL
        for (int key = 0; key < ABREAST; key += QUADS) {
            const I32 real = lane_index() < QUAD * (count - n - key);
            const F32 scores = select(real, summed(products + key), splat(-INF));
            store(weights + QUAD * (n + key), scores);
            top = max(scores, top);
        }
    }

    top = across_quads(top, [](F32 a, F32 b) { return max(a, b); });
    const F32 kept = exp(load(partial) - top);
    F32 total = load(partial + LANES) * kept;
    for (int i = 0; i < QUAD * count; i += LANES) {
        const F32 x = exp(load(weights + i) - top);
        store(weights + i, x);
        total += x;
    }
    store(partial, top);
    store(partial + LANES, total);

    for (int64_t d = 0; d < pitch; d += ABREAST * LANES) {
        float *const to = partial + STATS + d;
        F32 sums[QUAD][ABREAST];
        MRT_UNROLL
        for (int i = 0; i < QUAD * ABREAST; ++i)
            sums[i / ABREAST][i % ABREAST] =
                load(to + i / ABREAST * pitch + i % ABREAST * LANES) * kept[i / ABREAST];
        for (int n = 0; n < count; ++n) {
            F32 values[ABREAST];
            MRT_UNROLL
            for (int v = 0; v < ABREAST; ++v) {
                values[v] = load(static_cast<const T *>(heads.values[first + n]) + d + v * LANES);
                if (v * LANES % LINE == 0)
                    prefetch(uintptr_t(next.values[n]) + (d + v * LANES) * sizeof(T));
            }
            MRT_UNROLL
            for (int i = 0; i < QUAD * ABREAST; ++i)
                sums[i / ABREAST][i % ABREAST] =
                    mul_add(values[i % ABREAST], weights[QUAD * n + i / ABREAST],
                            sums[i / ABREAST][i % ABREAST]);
        }
        MRT_UNROLL
        for (int i = 0; i < QUAD * ABREAST; ++i)
            store(to + i / ABREAST * pitch + i % ABREAST * LANES, sums[i / ABREAST][i % ABREAST]);
    }
}

// One chunk's steps. `memory` holds its queries, [tokens, kv_heads, quads, QUAD, pitch], and then
// its partial results, [kv_heads, segments, tokens, quads, STATS + QUAD * pitch].
class Steps {
  public:
    Steps(const Attention &call, const Chunk &chunk, float *memory)
        : call(call), p(call.p), chunk(chunk), memory(memory), tokens(chunk.tokens.length),
          quads(ceil_div(p.group, QUAD)), partial_size(STATS + QUAD * p.pitch),
          keys{visible_keys(p, chunk, 0).begin, visible_keys(p, chunk, tokens - 1).end},
          segments(ceil_div(keys.end, SEGMENT) - keys.begin / SEGMENT) {}

    int64_t tasks() const { return p.kv_heads * segments; }
    int64_t floats() const { return query_at(tokens, 0) + tasks() * tokens * quads * partial_size; }
    static int64_t spare_floats(const AttentionParams &p) { return 2 * BLOCK * p.pitch; }

    void prepare(int i, const Rotation &by) const {
        for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
            for (int member = 0; member < quads * QUAD; ++member) {
                float *const to = memory + query_at(i, kv_head) + int64_t(member) * p.pitch;
                if (member < p.group)
                    call.query(chunk, i, kv_head * p.group + member, by, to);
                else
                    __builtin_memset(to, 0, sizeof(float) * p.pitch);
            }
        }
    }

    // A task is one segment of one KV head. The thread's next is mostly the following segment.
    void run(int64_t task, float *spare) const {
        const int kv_head = int(task / segments);
        const int start = int(keys.begin / SEGMENT + task % segments) * SEGMENT;
        float *const partials = memory + partial_at(task, 0);
        __builtin_memset(partials, 0, sizeof(float) * tokens * quads * partial_size);
        for (int64_t n = 0; n < tokens * quads; ++n)
            store(partials + n * partial_size, splat(NO_SCORE));

        const bool in_place = p.dim == p.pitch && p.key_cache.dtype == p.value_cache.dtype &&
                              p.key_cache.stride[3] == 1 && p.value_cache.stride[3] == 1;
        const auto add = with_dtype(in_place ? p.key_cache.dtype : FLOAT32,
                                    [](auto type) { return &add_keys<decltype(type)>; });
        Block blocks[2];
        Heads heads[2];
        find(max(start, keys.begin), kv_head, blocks[0], heads[0]);
        int turn = 0;
        for (int first = start + max(keys.begin - start, 0) / BLOCK * BLOCK;
             first < min(start + SEGMENT, keys.end); first += BLOCK, turn ^= 1) {
            const Block &block = blocks[turn];
            find(first + BLOCK, kv_head, blocks[turn ^ 1], heads[turn ^ 1]);
            if (!in_place)
                widen(block, kv_head, spare, heads[turn]);
            for (int i = 0; i < tokens; ++i) {
                const Keys seen = visible_keys(p, chunk, i);
                int begin = 0, end = block.count;
                while (begin < end && block.positions[begin] < seen.begin)
                    ++begin;
                while (begin < end && block.positions[end - 1] >= seen.end)
                    --end;
                for (int64_t quad = 0; begin < end && quad < quads; ++quad)
                    add(memory + query_at(i, kv_head) + quad * QUAD * p.pitch, p.pitch, heads[turn],
                        begin, end - begin, heads[turn ^ 1],
                        partials + (i * quads + quad) * partial_size);
            }
        }
    }

    // Merges the segments of token i's rows, in order.
    void finish(int i, int kv_head) const {
        const int64_t step = tokens * quads * partial_size, pitch = p.pitch;
        for (int quad = 0; quad < quads; ++quad) {
            const float *first = memory + partial_at(kv_head * segments, i) + quad * partial_size;
            F32 top = splat(NO_SCORE), total = {};
            for (int64_t n = 0; n < segments; ++n)
                top = max(load(first + n * step), top);
            const int members = min(QUAD, p.group - quad * QUAD);
            float sums[QUAD * MAX_HEAD_DIM];
            __builtin_memset(sums, 0, sizeof(float) * QUAD * pitch);
            for (int64_t n = 0; n < segments; ++n) {
                const float *const partial = first + n * step;
                const F32 weight = exp(load(partial) - top);
                total = mul_add(load(partial + LANES), weight, total);
                for (int head = 0; head < members; ++head) {
                    for (int64_t d = head * pitch; d < (head + 1) * pitch; d += LANES)
                        store(sums + d,
                              mul_add(load(partial + STATS + d), weight[head], load(sums + d)));
                }
            }
            total = across_quads(total, [](F32 a, F32 b) { return a + b; });
            for (int head = 0; head < members; ++head)
                call.write(chunk.tokens.row, chunk.tokens.start + i,
                           kv_head * p.group + quad * QUAD + head, sums + head * pitch,
                           total[head]);
        }
    }

  private:
    int64_t query_at(int64_t i, int kv_head) const {
        return (i * p.kv_heads + kv_head) * quads * QUAD * p.pitch;
    }
    int64_t partial_at(int64_t task, int i) const {
        return query_at(tokens, 0) + (task * tokens + i) * quads * partial_size;
    }

    void find(int first, int kv_head, Block &block, Heads &heads) const {
        call.locate(chunk, first, keys.end, block);
        const auto list = [&](const void *base, const Operand &cache, const void **to) {
            const int64_t size = size_of(cache.dtype);
            for (int n = 0; n < block.count; ++n)
                to[n] = static_cast<const char *>(base) +
                        size * head_at(cache, block.cells[n].page, block.cells[n].row, kv_head);
            for (int n = block.count; n < BLOCK + ABREAST; ++n)
                to[n] = block.count ? to[block.count - 1] : memory;
        };
        list(call.key_cache, p.key_cache, heads.keys);
        list(call.value_cache, p.value_cache, heads.values);
    }

    void widen(const Block &block, int kv_head, float *spare, Heads &heads) const {
        float *const values = spare + BLOCK * p.pitch;
        call.widen(call.key_cache, p.key_cache, block, kv_head, spare, p.pitch);
        call.widen(call.value_cache, p.value_cache, block, kv_head, values, p.pitch);
        for (int n = 0; block.count && n < BLOCK + ABREAST; ++n) {
            heads.keys[n] = spare + min(n, block.count - 1) * p.pitch;
            heads.values[n] = values + min(n, block.count - 1) * p.pitch;
        }
    }

    const Attention &call;
    const AttentionParams &p;
    const Chunk chunk;
    float *const memory;
    const int tokens;
    const int64_t quads, partial_size;
    const Keys keys;
    const int64_t segments;
};

} // namespace

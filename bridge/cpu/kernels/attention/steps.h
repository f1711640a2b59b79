// Attention for decode steps and windows of drafts.
//
// Segments and blocks of keys start at fixed positions, and no two tokens share any arithmetic. So
// a row has the same bits alone, in a window, in any batch and on any number of threads.
#pragma once

#include "quad.h"

// The keys of a partial result. In sparse prefill, there are tokens enough to keep all threads
// busy.
constexpr int STEP_SEGMENT = 4 * BLOCK, WHOLE_LIST = 1 << 30;

// One chunk's steps. `memory` holds its queries, [tokens, kv_heads, quads, QUAD, pitch], and then
// its partial results, [kv_heads, segments, tokens, quads, STATS + QUAD * pitch].
class Steps {
  public:
    Steps(const Attention &call, const Chunk &chunk, int segment_keys, int threads, float *memory)
        : call(call), p(call.p), chunk(chunk), memory(memory), tokens(chunk.tokens.length),
          quads(ceil_div(p.group, QUAD)), partial_size(STATS + QUAD * p.pitch),
          keys{visible_keys(p, chunk, 0).begin, visible_keys(p, chunk, tokens - 1).end},
          segment_keys(segment_keys),
          segments(ceil_div(int64_t(keys.end), segment_keys) - keys.begin / segment_keys),
          task_heads(segments >= 4 * threads ? p.kv_heads : 1) {}

    int64_t tasks() const { return p.kv_heads / task_heads * segments; }
    int64_t floats() const { return partial_at(p.kv_heads, 0, 0); }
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

    // A task is one segment, and the thread's next is mostly the following one.
    void run(int64_t task, float *spare) const {
        const int64_t segment = task % segments;
        const int first_head = int(task / segments) * task_heads;
        for (int kv_head = first_head; kv_head < first_head + task_heads; ++kv_head) {
            float *const partials = memory + partial_at(kv_head, segment, 0);
            __builtin_memset(partials, 0, sizeof(float) * tokens * quads * partial_size);
            for (int64_t n = 0; n < tokens * quads; ++n)
                store(partials + n * partial_size, splat(NO_SCORE));
        }
        const int start = int(keys.begin / segment_keys + segment) * segment_keys;
        Block blocks[2];
        call.locate(chunk, max(start, keys.begin), keys.end, blocks[0]);
        for (int first = max(start, keys.begin / BLOCK * BLOCK), turn = 0;
             first - start < min(segment_keys, keys.end - start); first += BLOCK, turn ^= 1) {
            call.locate(chunk, first + BLOCK, keys.end, blocks[turn ^ 1]);
            for (int n = 0; n < task_heads && blocks[turn].count; ++n) {
                Heads ahead;
                list_ahead(blocks[turn ^ 1], first_head, n, ahead);
                add_block(blocks[turn], first_head + n, segment, ahead, spare);
            }
        }
    }

    // Merges the segments of token i's rows, in order.
    void finish(int i, int kv_head) const {
        const int64_t step = tokens * quads * partial_size, pitch = p.pitch;
        for (int quad = 0; quad < quads; ++quad) {
            const float *first = memory + partial_at(kv_head, 0, i) + quad * partial_size;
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
                           kv_head * p.group + quad * QUAD + head, sums + head * pitch, top[head],
                           total[head]);
        }
    }

  private:
    int64_t query_at(int64_t i, int kv_head) const {
        return (i * p.kv_heads + kv_head) * quads * QUAD * p.pitch;
    }
    int64_t partial_at(int kv_head, int64_t segment, int i) const {
        return query_at(tokens, 0) +
               ((kv_head * segments + segment) * tokens + i) * quads * partial_size;
    }

    // What to fetch during a task's head `turn`: that share of the next block, in memory's order.
    void list_ahead(const Block &next, int first_head, int turn, Heads &ahead) const {
        const int64_t key_step = step_of(p.key_cache, 2), value_step = step_of(p.value_cache, 2);
        int key = turn * BLOCK / task_heads, head = turn * BLOCK % task_heads;
        for (int n = 0; n < BLOCK; ++n) {
            ahead.keys[n] = next.keys[key] + (first_head + head) * key_step;
            ahead.values[n] = next.values[key] + (first_head + head) * value_step;
            if (++head == task_heads)
                head = 0, ++key;
        }
    }

    void add_block(const Block &block, int kv_head, int64_t segment, const Heads &ahead,
                   float *spare) const {
        const bool in_place = p.dim == p.pitch && p.key_cache.dtype == p.value_cache.dtype &&
                              p.key_cache.stride[3] == 1 && p.value_cache.stride[3] == 1;
        Heads heads;
        for (int n = 0; n < LISTED; ++n) {
            heads.keys[n] = block.keys[n] + kv_head * step_of(p.key_cache, 2);
            heads.values[n] = block.values[n] + kv_head * step_of(p.value_cache, 2);
        }
        if (!in_place) {
            float *const values = spare + BLOCK * p.pitch;
            call.widen(block.keys, block.count, p.key_cache, kv_head, spare, p.pitch);
            call.widen(block.values, block.count, p.value_cache, kv_head, values, p.pitch);
            for (int n = 0; n < LISTED; ++n) {
                const int key = min(n, block.count - 1);
                heads.keys[n] = uintptr_t(spare + key * p.pitch);
                heads.values[n] = uintptr_t(values + key * p.pitch);
            }
        }
        const int dtype = in_place ? p.key_cache.dtype : FLOAT32;
        for (int i = 0; i < tokens; ++i) {
            const Keys seen = visible_keys(p, chunk, i);
            int begin = 0, end = block.count;
            while (begin < end && block.positions[begin] < seen.begin)
                ++begin;
            while (begin < end && block.positions[end - 1] >= seen.end)
                --end;
            for (int64_t quad = 0; begin < end && quad < quads; ++quad)
                keys_adder(dtype, p.group - quad * QUAD)(
                    memory + query_at(i, kv_head) + quad * QUAD * p.pitch, p.pitch, heads, begin,
                    end - begin, i + quad == 0 ? &ahead : nullptr,
                    memory + partial_at(kv_head, segment, i) + quad * partial_size);
        }
    }

    const Attention &call;
    const AttentionParams &p;
    const Chunk chunk;
    float *const memory;
    const int tokens;
    const int64_t quads, partial_size;
    const Keys keys;
    const int segment_keys;
    const int64_t segments;
    const int task_heads; // all, if that leaves enough tasks, since memory is quickest in order
};

// Attention for long chunks. Rows lie across the lanes, so both products take single elements of
// keys or values, and the softmax needs no sums across lanes. A row is one query head of one token.
#pragma once

#include "heads.h"

constexpr int STRIP = 4; // keys, or elements of a value
constexpr int VECTORS = REGISTERS == 32 ? 4 : 3;
constexpr int ROWS = VECTORS * LANES; // of a task

// sums[i][row] += the sum over n < count of a[i * across + n * along] * b[n][row].
MRT_INLINE void multiply(const float *a, int64_t across, int64_t along, const float *b,
                         int64_t count, F32 (&sums)[STRIP][VECTORS]) {
    for (int64_t n = 0; n < count; ++n) {
        F32 rows[VECTORS];
        MRT_UNROLL
        for (int v = 0; v < VECTORS; ++v)
            rows[v] = in_register(load(b + n * ROWS + v * LANES));
        MRT_UNROLL
        for (int i = 0; i < STRIP; ++i) {
            MRT_UNROLL
            for (int v = 0; v < VECTORS; ++v)
                sums[i][v] = mul_add(rows[v], a[i * across + n * along], sums[i][v]);
        }
    }
}

// One task: up to ROWS rows of one KV head, over all the keys that they see.
class Prefill {
  public:
    static int64_t tasks(const AttentionParams &p, const Chunk &chunk) {
        return p.kv_heads * ceil_div(int64_t(chunk.tokens.length) * p.group, ROWS);
    }
    static int64_t spare_floats(const AttentionParams &p) {
        return (2 * p.pitch + BLOCK) * ROWS + BLOCK * (p.pitch + PADDING);
    }

    Prefill(const Attention &call, const Chunk &chunk, int64_t task, float *spare)
        : call(call), p(call.p), chunk(chunk), pitch(p.pitch + PADDING), queries(spare),
          sums(queries + p.pitch * ROWS), weights(sums + p.pitch * ROWS),
          heads(weights + BLOCK * ROWS) {
        // Later rows see more keys, so they go first, and the threads end together.
        const int64_t groups = tasks(p, chunk) / p.kv_heads;
        kv_head = int(task / groups);
        first_row = (groups - 1 - task % groups) * ROWS;
        rows = int(min<int64_t>(ROWS, int64_t(chunk.tokens.length) * p.group - first_row));
    }

    void run() {
        prepare();
        const int end = ends[ROWS - 1];
        Block next;
        call.locate(chunk, begins[0], end, next);
        for (int first = begins[0] / BLOCK * BLOCK; first < end; first += BLOCK) {
            const Block block = next;
            call.locate(chunk, first + BLOCK, end, next);
            if (!block.count)
                continue;
            call.widen(block.keys, block.count, p.key_cache, kv_head, heads, pitch);
            score(block.count, next);
            call.widen(block.values, block.count, p.value_cache, kv_head, heads, pitch);
            if (block.positions[0] < begins[ROWS - 1] ||
                block.positions[block.count - 1] >= ends[0])
                hide(block);
            add_values(block.count);
        }
        finish();
    }

  private:
    static constexpr int PADDING = 16; // so that the heads of a block fall in all the cache's sets

    int64_t width() const { return round_up(p.dim, LANES); }
    int token_of(int row) const { return int((first_row + min(row, rows - 1)) / p.group); }
    int head_of(int row) const { return kv_head * p.group + int((first_row + row) % p.group); }

    void prepare() {
        Rotation by;
        for (int row = 0, turned_to = -1; row < ROWS; ++row) {
            const int i = token_of(row);
            float *const query = heads + row % LANES * pitch;
            if (i != turned_to)
                call.rotation_at(chunk.start + (turned_to = i), by);
            if (row < rows)
                call.query(chunk, i, head_of(row), by, query);
            else
                __builtin_memset(query, 0, sizeof(float) * p.pitch);
            if (row % LANES == LANES - 1)
                transpose_lines(heads, pitch, LANES, width(), queries + row / LANES * LANES, ROWS);
            const Keys seen = visible_keys(p, chunk, i);
            begins[row] = seen.begin, ends[row] = seen.end;
            tops[row] = NO_SCORE, totals[row] = 0;
        }
        __builtin_memset(sums, 0, sizeof(float) * p.pitch * ROWS);
    }

    void fetch(uintptr_t first_head, const Operand &cache) const {
        for (int at = 0; at < p.dim * float_size(cache.dtype); at += 64)
            prefetch_far(first_head + kv_head * step_of(cache, 2) + at);
    }

    // The last strip may take in stale heads, whose scores are never read. Fetches the `next`.
    MRT_NOINLINE void score(int count, const Heads &next) {
        for (int key = 0; key < count; key += STRIP) {
            for (int n = key; n < key + STRIP; ++n)
                fetch(next.keys[n], p.key_cache), fetch(next.values[n], p.value_cache);
            F32 scores[STRIP][VECTORS] = {};
            multiply(heads + key * pitch, pitch, 1, queries, p.dim, scores);
            MRT_UNROLL
            for (int i = 0; i < STRIP * VECTORS; ++i)
                store(weights + key * ROWS + i * LANES, scores[i / VECTORS][i % VECTORS]);
        }
    }

    // A value that is not finite would reach the rows that do not see it, as 0 times itself. So it
    // is taken out, and its scores are made NaN instead.
    void hide(const Block &block) {
        for (int key = 0; key < block.count; ++key) {
            float *const value = heads + key * pitch;
            I32 finite = splat(-1);
            for (int d = 0; d < p.dim; d += LANES)
                finite &= abs(load(value + d)) < INF;
            const bool spoilt = mask_bits(~finite);
            if (spoilt)
                __builtin_memset(value, 0, sizeof(float) * p.pitch);
            for (int row = 0; row < ROWS; row += LANES) {
                const int position = block.positions[key];
                const I32 seen = (load(begins + row) <= position) & (load(ends + row) > position);
                float *const at = weights + key * ROWS + row;
                store(at, select(seen, spoilt ? splat(__builtin_nanf("")) : load(at), splat(-INF)));
            }
        }
    }

    MRT_NOINLINE void add_values(int count) {
        F32 kept[VECTORS];
        for (int v = 0; v < VECTORS; ++v) {
            float *const scores = weights + v * LANES;
            F32 top = load(tops + v * LANES), total = {};
            for (int key = 0; key < count; ++key)
                top = max(load(scores + key * ROWS), top);
            for (int key = 0; key < count; ++key) {
                const F32 weight = exp(load(scores + key * ROWS) - top);
                store(scores + key * ROWS, weight);
                total += weight;
            }
            kept[v] = exp(load(tops + v * LANES) - top);
            store(tops + v * LANES, top);
            store(totals + v * LANES, mul_add(load(totals + v * LANES), kept[v], total));
        }
        float *at = sums;
        for (int d = 0; d < p.dim; d += STRIP) {
            F32 added[STRIP][VECTORS] = {};
            multiply(heads + d, 1, pitch, weights, count, added);
            MRT_UNROLL
            for (int i = 0; i < STRIP * VECTORS; ++i, at += LANES)
                store(at, mul_add(load(at), kept[i % VECTORS], added[i / VECTORS][i % VECTORS]));
        }
    }

    void finish() {
        for (int row = 0; row < rows; ++row) {
            if (row % LANES == 0)
                transpose_lines(sums + row, ROWS, width(), LANES, heads, pitch);
            call.write(chunk.tokens.row, chunk.tokens.start + token_of(row), head_of(row),
                       heads + row % LANES * pitch, tops[row], totals[row]);
        }
    }

    const Attention &call;
    const AttentionParams &p;
    const Chunk chunk;
    const int64_t pitch;
    float *const queries, *const sums; // [p.pitch, ROWS]
    float *const weights;              // [BLOCK, ROWS]
    float *const heads;                // [BLOCK, pitch]
    int kv_head, rows;
    int64_t first_row;
    int32_t begins[ROWS], ends[ROWS]; // of the keys that each row sees
    float tops[ROWS], totals[ROWS];
};

// What both forms of attention share: heads of q, k and v on their way in, keys in the caches, and
// rows on their way out. A head in working memory is `pitch` floats, with zeros past its end.
#pragma once

#include "attention/params.h"
#include "common/batch.h"

#include "attention/visible.h"

constexpr int BLOCK = 32; // blocks of keys start at multiples of this, whatever the call
constexpr int ABREAST = REGISTERS / 8; // keys, or vectors of a value, that a step takes at a time
constexpr int LISTED = BLOCK + ABREAST;
// The top score before any key. It is finite, so that a hidden key's -inf always weighs 0.
constexpr float NO_SCORE = -3e38f;

// RoPE's factors at one position.
struct Rotation {
    float cos[MAX_HEAD_DIM / 2], sin[MAX_HEAD_DIM / 2];
};

// The addresses of a block's heads. The lists go on past its last with more that may be read.
struct Heads {
    uintptr_t keys[LISTED], values[LISTED];
};

// The keys of a block that have a page, in order, and where their first KV head is.
struct Block : Heads {
    int count;
    int positions[BLOCK];
};

// In bytes.
inline int64_t step_of(const Operand &cache, int axis) {
    return float_size(cache.dtype) * cache.stride[axis];
}

struct Attention {
    const AttentionParams &p;
    const void *q, *k, *v, *gate;
    const float *frequencies;
    const void *q_norm, *k_norm, *sinks;
    const int32_t *page_table, *blocks;
    void *key_cache, *value_cache, *y;

    // Whole turns are taken off in double, so the angle is as accurate at every position.
    void rotation_at(int position, Rotation &to) const {
        constexpr double TURNS = 0.15915494309189535, WHOLE = 0x1.8p52;
        for (int i = 0; i < p.turned; ++i) {
            const double turns = double(position) * frequencies[i] * TURNS;
            to.sin[i] = float((turns - ((turns + WHOLE) - WHOLE)) * 3.141592653589793);
        }
        for (int i = 0; i < p.turned; i += LANES) {
            const F32 x = load(to.sin + i, p.turned - i), xx = x * x; // half of the angle
            const F32 s = x * polynomial(xx, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880,
                                         -1.f / 39916800);
            const F32 c = polynomial(xx, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320,
                                     -1.f / 3628800, 1.f / 479001600);
            store(to.cos + i, (c - s) * (c + s) * p.rope_scale);
            store(to.sin + i, s * c * (2 * p.rope_scale));
        }
    }

    MRT_NOINLINE void widen(const void *base, const Operand &array, int64_t first,
                            float *to) const {
        const int64_t dim = p.dim, pitch = p.pitch, step = dim > 1 ? array.stride[3] : 1;
        with_dtype(array.dtype, [&](auto type) {
            const auto *from = static_cast<const decltype(type) *>(base) + first;
            for (int64_t d = 0; d < pitch; d += LANES)
                store(to + d, d < dim ? load(from + d * step, dim - d, step) : F32{});
        });
    }

    float inverse_rms(const float *x) const {
        F32 squares = {};
        for (int d = 0; d < p.dim; d += LANES)
            squares = mul_add(load(x + d), load(x + d), squares);
        return 1 / __builtin_sqrtf(reduce_sum(squares) / float(p.dim) + p.eps);
    }

    void scale(float *x, float factor) const {
        for (int d = 0; d < p.dim; d += LANES)
            store(x + d, load(x + d) * factor);
    }

    MRT_NOINLINE void rope(float *__restrict x, const void *gains, int gains_dtype,
                           const Rotation &by) const {
        const int dim = p.dim, turned = p.turned;
        if (gains) {
            const float factor = inverse_rms(x);
            for (int d = 0; d < dim; d += LANES)
                store(x + d, load(x + d) * factor * load_any(gains, gains_dtype, d, dim - d),
                      dim - d);
        }
        const auto turn = [&](int i, float &a, float &b) MRT_INLINE_LAMBDA {
            const float first = a * by.cos[i] - b * by.sin[i];
            b = b * by.cos[i] + a * by.sin[i];
            a = first;
        };
        for (int i = 0; p.interleaved && i < turned; ++i)
            turn(i, x[2 * i], x[2 * i + 1]);
        for (int i = 0; !p.interleaved && i < turned; ++i)
            turn(i, x[i], x[i + turned]);
    }

    // A scaled query of the chunk's token i.
    void query(const Chunk &chunk, int i, int head, const Rotation &by, float *to) const {
        widen(q, p.q, head_at(p.q, chunk.tokens.row, chunk.tokens.start + i, head), to);
        rope(to, q_norm, p.q_norm.dtype, by);
        scale(to, p.scale);
    }

    // float16 saturates, since one infinite key or value would spoil the rest of its sequence.
    MRT_NOINLINE void narrow(const float *from, void *base, const Operand &cache,
                             int64_t first) const {
        const F32 most = splat(cache.dtype == FLOAT16 ? 65504.f : INF);
        const int64_t step = cache.stride[3];
        for (int d = 0; d < p.dim; d += LANES)
            store_any(base, cache.dtype, first + d * step, min(most, max(-most, load(from + d))),
                      p.dim - d, step);
    }

    void store_token(const Chunk &chunk, int i, const Rotation &by) const {
        const Cell cell = cell_at(p, page_table, chunk, chunk.start + i, p.capacity);
        const int row = chunk.tokens.row, token = chunk.tokens.start + i;
        float x[MAX_HEAD_DIM];
        for (int head = 0; k && cell.page >= 0 && head < p.kv_heads; ++head) {
            widen(k, p.k, head_at(p.k, row, token, head), x);
            rope(x, k_norm, p.k_norm.dtype, by);
            narrow(x, key_cache, p.key_cache, head_at(p.key_cache, cell.page, cell.row, head));
            widen(v, p.v, head_at(p.v, row, token, head), x);
            if (p.v_norm)
                scale(x, inverse_rms(x));
            narrow(x, value_cache, p.value_cache,
                   head_at(p.value_cache, cell.page, cell.row, head));
        }
    }

    // The keys from `first` to the end of its block, or to `end`. With lists of blocks, a chunk is
    // one token.
    MRT_NOINLINE void locate(const Chunk &chunk, int first, int end, Block &block) const {
        const int64_t key_step = step_of(p.key_cache, 1), value_step = step_of(p.value_cache, 1);
        end = min(end, first / BLOCK * BLOCK + BLOCK);
        int count = 0;
        for (int position = first, stop; position < end; position = stop) {
            const Cell cell = checked(p, key_cell(p, page_table, blocks, chunk, 0, position, end));
            stop = position + (chunk.sparse ? 1 : min(end - position, p.page_size - cell.row));
            uintptr_t key = uintptr_t(key_cache) + cell.page * step_of(p.key_cache, 0),
                      value = uintptr_t(value_cache) + cell.page * step_of(p.value_cache, 0);
            for (int64_t row = cell.row; cell.page >= 0 && position < stop; ++row, ++count) {
                block.positions[count] = position++;
                block.keys[count] = key + row * key_step;
                block.values[count] = value + row * value_step;
            }
        }
        block.count = count;
        for (int n = count; n < LISTED; ++n)
            block.keys[n] = count ? block.keys[0] : uintptr_t(key_cache),
            block.values[n] = count ? block.values[0] : uintptr_t(value_cache);
    }

    void widen(const uintptr_t *heads, int count, const Operand &cache, int kv_head, float *to,
               int64_t step) const {
        for (int n = 0; n < count; ++n)
            widen(reinterpret_cast<const void *>(heads[n]), cache, kv_head * cache.stride[2],
                  to + n * step);
    }

    // Writes sum / total, gated, where both are weighted by exp(score - top). A row without keys is
    // zero.
    MRT_NOINLINE void write(int row, int token, int head, const float *sum, float top,
                            float total) const {
        const int64_t from = head_at(p.gate, row, token, head), to = head_at(p.y, row, token, head);
        const float sink = sinks ? exp(load_any(sinks, p.sinks.dtype, head, 1) - top)[0] : 0;
        const float factor = 1 / (total + sink);
        for (int d = 0; d < p.dim; d += LANES) {
            F32 x = total == 0 ? F32{} : load(sum + d) * factor;
            if (gate && total != 0)
                x *= sigmoid(load_any(gate, p.gate.dtype, from + d, p.dim - d));
            store_any(y, p.y.dtype, to + d, x, p.dim - d);
        }
    }
};

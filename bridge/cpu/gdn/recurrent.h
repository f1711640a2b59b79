// The delta rule, token by token. A step reads a strip of the state, and then rewrites it:
//
//     delta = beta (v - decay S^T k);   o = scale (decay S^T q + (k . q) delta)
//     S = decay S + k delta^T
//
// Every sum runs in an order set by K and the state's layout alone. So decoding, verifying and
// committing give the same bits, however the tokens are divided among calls and threads.
#pragma once

#include "block.h"

namespace {

// Memory that will be wanted soon. Asking for a line at each turn of a loop keeps the memory system
// busy while the arithmetic runs.
struct Lookahead {
    uintptr_t next;
    int64_t step; // 0 if there is nothing to fetch

    MRT_INLINE void fetch() {
        __builtin_prefetch(reinterpret_cast<const void *>(next), 0, 2);
        next += step;
    }
};

struct Projections {
    float k[STRIP], q[STRIP];
};

template <bool WHOLE>
MRT_INLINE F32 load_part(const float *at, int count) {
    return WHOLE || count >= LANES ? load(at) : load_few(at, count);
}

template <bool WHOLE>
MRT_INLINE void store_part(float *at, F32 x, int count) {
    WHOLE || count >= LANES ? store(at, x) : store_few(at, x, count);
}

// Lines run along V. Unless WHOLE, the strip is narrower than STRIP.
template <bool WHOLE>
struct ValuesInner {
    static MRT_INLINE void project(const float *s, int64_t line, int keys, int width,
                                   const float *k, const float *q, Projections &out,
                                   Lookahead &ahead) {
        F32 with_k[STRIP_VECTORS] = {}, with_q[STRIP_VECTORS] = {};
        for (int i = 0; i < keys; ++i, s += line) {
            ahead.fetch();
            MRT_UNROLL
            for (int j = 0; j < STRIP_VECTORS; ++j) {
                const F32 x = load_part<WHOLE>(s + j * LANES, width - j * LANES);
                with_k[j] = mul_add(x, k[i], with_k[j]);
                with_q[j] = mul_add(x, q[i], with_q[j]);
            }
        }
        MRT_UNROLL
        for (int j = 0; j < STRIP_VECTORS; ++j) {
            store(out.k + j * LANES, with_k[j]);
            store(out.q + j * LANES, with_q[j]);
        }
    }

    // From the last line, which is the likeliest to be in the nearest cache still.
    static MRT_INLINE void update(const float *s, int64_t line, float *to, int64_t to_line,
                                  int keys, int width, float decay, const float *k,
                                  const float *delta, Lookahead &ahead) {
        F32 change[STRIP_VECTORS];
        MRT_UNROLL
        for (int j = 0; j < STRIP_VECTORS; ++j)
            change[j] = load(delta + j * LANES);
        for (int64_t i = keys - 1; i >= 0; --i) {
            ahead.fetch();
            const float key = k[i];
            MRT_UNROLL
            for (int j = 0; j < STRIP_VECTORS; ++j) {
                const int count = width - j * LANES;
                const F32 x = load_part<WHOLE>(s + i * line + j * LANES, count);
                store_part<WHOLE>(to + i * to_line + j * LANES, mul_add(change[j], key, x * decay),
                                  count);
            }
        }
    }
};

// Stores the sum of the lanes of each of four vectors.
MRT_INLINE void store_sums(float *at, F32 *x) {
    transpose_quads(x);
    const F32 sums = (x[0] + x[1]) + (x[2] + x[3]);
#ifdef MRT_ISA_AVX2
    store_bits(at, _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1));
#else
    store(at, sums);
#endif
}

// Lines run along K, and the strip is `width` of them.
struct KeysInner {
    static constexpr int ROWS = STRIP_VECTORS;

    static MRT_INLINE void project(const float *s, int64_t line, int keys, int width,
                                   const float *k, const float *q, Projections &out,
                                   Lookahead &ahead) {
        for (int first = 0; first < width; first += ROWS) {
            const float *rows[ROWS];
            MRT_UNROLL
            for (int r = 0; r < ROWS; ++r)
                rows[r] = s + min(first + r, width - 1) * line;
            F32 with_k[ROWS] = {}, with_q[ROWS] = {};
            const auto add = [&](int64_t i, int count) __attribute__((always_inline)) {
                MRT_UNROLL
                for (int r = 0; r < ROWS; ++r) {
                    const F32 x = load_part<false>(rows[r] + i, count);
                    with_k[r] = mul_add(x, load(k + i), with_k[r]);
                    with_q[r] = mul_add(x, load(q + i), with_q[r]);
                }
            };
            int64_t i = 0;
            for (; i + LANES <= keys; i += LANES) {
                ahead.fetch();
                add(i, LANES);
            }
            if (i < keys)
                add(i, keys % LANES);
            MRT_UNROLL
            for (int r = 0; r < ROWS; r += 4) {
                store_sums(out.k + first + r, with_k + r);
                store_sums(out.q + first + r, with_q + r);
            }
        }
    }

    template <int N>
    static MRT_INLINE void update_rows(const float *s, int64_t line, float *to, int64_t to_line,
                                       int keys, float decay, const float *k, const float *delta,
                                       Lookahead &ahead) {
        float change[N];
        MRT_UNROLL
        for (int r = 0; r < N; ++r)
            change[r] = delta[r];
        const auto rewrite = [&](int64_t i, int count) __attribute__((always_inline)) {
            const F32 key = load(k + i);
            MRT_UNROLL
            for (int r = 0; r < N; ++r) {
                const F32 x = load_part<false>(s + r * line + i, count);
                store_part<false>(to + r * to_line + i, mul_add(key, change[r], x * decay), count);
            }
        };
        int64_t i = 0;
        for (; i + LANES <= keys; i += LANES) {
            ahead.fetch();
            rewrite(i, LANES);
        }
        if (i < keys)
            rewrite(i, keys % LANES);
    }

    static MRT_INLINE void update(const float *s, int64_t line, float *to, int64_t to_line,
                                  int keys, int width, float decay, const float *k,
                                  const float *delta, Lookahead &ahead) {
        int r = 0;
        for (; r + ROWS <= width; r += ROWS)
            update_rows<ROWS>(s + r * line, line, to + r * to_line, to_line, keys, decay, k,
                              delta + r, ahead);
        for (; r < width; ++r)
            update_rows<1>(s + r * line, line, to + r * to_line, to_line, keys, decay, k, delta + r,
                           ahead);
    }
};

// Where a block's steps find the state, keep it between tokens, and leave it (nowhere, if null).
struct Route {
    State from, through, to;
};

template <typename Layout>
MRT_NOINLINE void step_strip(const Block &b, const float *overlap, const Route &route, int column,
                             Lookahead &lookahead) {
    const int keys = b.key_dim, width = min(STRIP, b.value_dim - column);
    Lookahead ahead = lookahead;
    const State *state = &route.from;
    Projections sums = {};
    for (int t = 0; t < b.tokens; ++t) {
        const float *k = b.k + t * KEY_PITCH, *q = b.q + t * KEY_PITCH, decay = b.decay[t];
        const int64_t row = t * b.value_pitch + column;
        Layout::project(state->strip(column), state->line, keys, width, k, q, sums, ahead);
        float delta[STRIP];
        MRT_UNROLL
        for (int c = 0; c < STRIP; c += LANES) {
            const F32 change = mul_add(load(sums.k + c), -decay, load(b.v + row + c)) * b.beta[t];
            store(delta + c, change);
            store(b.o + row + c, mul_add(change, overlap[t], load(sums.q + c) * decay) * b.scale);
        }
        const State *next = t + 1 < b.tokens ? &route.through : &route.to;
        if (next->data)
            Layout::update(state->strip(column), state->line, next->strip(column), next->line, keys,
                           width, decay, k, delta, ahead);
        state = next;
    }
    lookahead = ahead;
}

// `upcoming` is the contiguous state that this thread will probably step next, or null.
inline void step_block(const Block &b, const Route &route, bool keys_inner, const void *upcoming) {
    float overlap[BLOCK];
    for (int t = 0; t < b.tokens; ++t)
        overlap[t] = dot(b.k + t * KEY_PITCH, b.q + t * KEY_PITCH, b.key_dim);
    // Each pass of each token takes a turn for every STRIP floats.
    const int passes = 2 * b.tokens - !route.to.data;
    Lookahead ahead = {uintptr_t(upcoming ? upcoming : b.k),
                       upcoming ? STRIP * int(sizeof(float)) / passes : 0};
    for (int column = 0; column < b.value_dim; column += STRIP) {
        if (keys_inner)
            step_strip<KeysInner>(b, overlap, route, column, ahead);
        else if (column + STRIP <= b.value_dim)
            step_strip<ValuesInner<true>>(b, overlap, route, column, ahead);
        else
            step_strip<ValuesInner<false>>(b, overlap, route, column, ahead);
    }
}

} // namespace

// The delta rule for a block of tokens at once, by matrix products: the chunked form of Yang, Kautz
// and Hatamizadeh's Gated Delta Networks. With D[i][j] the decay from token j to token i, and P[i]
// the decay from before the block to token i,
//
//     u[i] = beta[i] (v[i] - P[i] S^T k[i] - sum over j < i of D[i][j] (k[i] . k[j]) u[j])
//     o[i] = scale (P[i] S^T q[i] + sum over j <= i of D[i][j] (q[i] . k[j]) u[j])
//     S = P[last] S + sum over j of D[last][j] k[j] u[j]^T
//
// Decays are running products, never differences of sums, so one of zero harms nothing. The system
// is solved by substitution, which is as stable as stepping.
#pragma once

#include "block.h"

namespace {

constexpr int TILE_VECTORS = STRIP_VECTORS / 2;
constexpr int TILE = TILE_VECTORS * LANES; // columns
constexpr int TILE_ROWS = 6;               // so that the sums take three quarters of the registers

// out = a b, plus `keep` times itself if ACCUMULATE. a[r][i] is at r * A_ROW + i * A_INNER.
template <int ROWS, int A_ROW, int A_INNER, bool ACCUMULATE>
MRT_INLINE void multiply_tile(const float *a, const float *b, int64_t b_pitch, int inner,
                              float *out, int64_t out_pitch, float keep) {
    F32 sum[ROWS][TILE_VECTORS];
    MRT_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        MRT_UNROLL
        for (int j = 0; j < TILE_VECTORS; ++j)
            sum[r][j] = ACCUMULATE ? load(out + r * out_pitch + j * LANES) * keep : F32{};
    }
    do {
        F32 x[TILE_VECTORS];
        MRT_UNROLL
        for (int j = 0; j < TILE_VECTORS; ++j)
            x[j] = load(b + j * LANES);
        MRT_UNROLL
        for (int r = 0; r < ROWS; ++r) {
            MRT_UNROLL
            for (int j = 0; j < TILE_VECTORS; ++j)
                sum[r][j] = mul_add(x[j], a[r * A_ROW], sum[r][j]);
        }
        a += A_INNER;
        b += b_pitch;
    } while (--inner);
    MRT_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        MRT_UNROLL
        for (int j = 0; j < TILE_VECTORS; ++j)
            store(out + r * out_pitch + j * LANES, sum[r][j]);
    }
}

// The same for a column of tiles. `rows` is a multiple of 4.
template <int A_ROW, int A_INNER, bool ACCUMULATE>
MRT_NOINLINE void multiply(int rows, const float *a, const float *b, int64_t b_pitch, int inner,
                           float *out, int64_t out_pitch, float keep = 0) {
    int r = 0;
    for (; r < rows / (2 * TILE_ROWS) * (2 * TILE_ROWS); r += TILE_ROWS)
        multiply_tile<TILE_ROWS, A_ROW, A_INNER, ACCUMULATE>(a + r * A_ROW, b, b_pitch, inner,
                                                             out + r * out_pitch, out_pitch, keep);
    for (; r < rows; r += 4)
        multiply_tile<4, A_ROW, A_INNER, ACCUMULATE>(a + r * A_ROW, b, b_pitch, inner,
                                                     out + r * out_pitch, out_pitch, keep);
}

// The rows of k, then those of q, times a column of tiles. Row BLOCK of `out` is q's first.
inline void project_block(const Block &b, const float *matrix, int64_t pitch, float *out,
                          int64_t out_pitch) {
    const auto rows = multiply<KEY_PITCH, 1, false>;
    const int count = int(round_up(b.tokens, 4));
    if (b.outputs && count == BLOCK)
        return rows(2 * BLOCK, b.k, matrix, pitch, b.key_dim, out, out_pitch, 0);
    rows(count, b.k, matrix, pitch, b.key_dim, out, out_pitch, 0);
    if (b.outputs)
        rows(count, b.q, matrix, pitch, b.key_dim, out + BLOCK * out_pitch, out_pitch, 0);
}

// The products of a block's keys and queries with its keys, which its value heads share.
struct Overlaps {
    float keys[MAX_KEY_DIM][BLOCK];
    float products[2 * BLOCK][BLOCK];

    void compute(const Block &b) {
        transpose_lines(b.k, KEY_PITCH, BLOCK, round_up(b.key_dim, LANES), keys[0], BLOCK);
        for (int j = 0; j < b.tokens; j += TILE)
            project_block(b, keys[0] + j, BLOCK, products[0] + j, BLOCK);
    }
};

// The coefficients of the three formulas, with their signs and scales.
struct Coefficients {
    float from_state[BLOCK];    // P
    float solve[BLOCK][BLOCK];  // -D (k . k)
    float output[BLOCK][BLOCK]; // D (q . k)
    float to_end[BLOCK];        // D[last]

    Coefficients(const Block &b, const Overlaps &overlaps) {
        float total = 1;
        for (int i = 0; i < b.tokens; ++i)
            from_state[i] = total *= b.decay[i];
        for (int j = 0; j < BLOCK; j += LANES) {
            F32 decays = {};
            for (int i = j; i < b.tokens; ++i) {
                decays = select(lane_index() == i - j, splat(1.f), decays * b.decay[i]);
                store(solve[i] + j, -decays * load(overlaps.products[i] + j));
                store(output[i] + j, decays * load(overlaps.products[BLOCK + i] + j));
            }
            store(to_end + j, decays);
        }
    }
};

// Turns N vectors of each row of v into D[last] u, and writes the outputs.
template <int N>
MRT_INLINE void solve_columns(const Block &b, const Coefficients &with, const float *projected,
                              int column) {
    const int64_t pitch = b.value_pitch;
    float *const u = b.v + column;
    F32 sum[N];
    const auto add_rows = [&](const float *factors, int count) __attribute__((always_inline)) {
        for (int j = 0; j < count; ++j) {
            MRT_UNROLL
            for (int n = 0; n < N; ++n)
                sum[n] = mul_add(load(u + j * pitch + n * LANES), factors[j], sum[n]);
        }
    };
    const auto put = [&](float *row, float factor) __attribute__((always_inline)) {
        MRT_UNROLL
        for (int n = 0; n < N; ++n)
            store(row + n * LANES, sum[n] * factor);
    };
    for (int i = 0; i < b.tokens; ++i) {
        MRT_UNROLL
        for (int n = 0; n < N; ++n)
            sum[n] = mul_add(load(projected + i * pitch + column + n * LANES), -with.from_state[i],
                             load(u + i * pitch + n * LANES));
        add_rows(with.solve[i], i);
        put(u + i * pitch, b.beta[i]);
    }
    for (int i = 0; i < b.tokens && b.outputs; ++i) {
        MRT_UNROLL
        for (int n = 0; n < N; ++n)
            sum[n] =
                load(projected + (BLOCK + i) * pitch + column + n * LANES) * with.from_state[i];
        add_rows(with.output[i], i + 1);
        put(b.o + i * pitch + column, b.scale);
    }
    for (int i = 0; i < b.tokens; ++i) {
        MRT_UNROLL
        for (int n = 0; n < N; ++n)
            sum[n] = load(u + i * pitch + n * LANES);
        put(u + i * pitch, with.to_end[i]);
    }
}

// `state` is packed, with lines along V, and `projected` has 2 * BLOCK rows like v's. Uses up v.
MRT_NOINLINE inline void chunk_block(const Block &b, const Overlaps &overlaps, const State &state,
                                     float *projected, bool advance) {
    const Coefficients with(b, overlaps);
    const int keys = int(round_up(b.key_dim, 4));
    for (int first = 0; first < b.value_dim; first += 2 * STRIP) {
        const int end = min(first + 2 * STRIP, b.value_dim);
        for (int c = first; c < end; c += TILE)
            project_block(b, state.strip(c) + c % STRIP, STRIP, projected + c, b.value_pitch);
        if (end - first > STRIP)
            solve_columns<2 * STRIP_VECTORS>(b, with, projected, first);
        else
            solve_columns<STRIP_VECTORS>(b, with, projected, first);
        for (int c = (end - 1) / TILE * TILE; c >= first && advance; c -= TILE)
            multiply<1, KEY_PITCH, true>(keys, b.k, b.v + c, b.value_pitch, b.tokens,
                                         state.strip(c) + c % STRIP, STRIP,
                                         with.from_state[b.tokens - 1]);
    }
}

} // namespace

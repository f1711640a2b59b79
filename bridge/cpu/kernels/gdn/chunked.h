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
#include "lookahead.h"

constexpr int TILE_VECTORS = REGISTERS / 8;
constexpr int TILE = TILE_VECTORS * LANES; // columns
constexpr int TILE_ROWS = 6;               // so that the sums take three quarters of the registers

// A [K, V] state as panels [V / TILE][K][TILE], each of which stays in the nearest cache.
struct Panels {
    float *data;
    int key_dim, value_dim;

    float *panel(int64_t column) const { return data + column * round_up(key_dim, 4); }

    // Rows are padded with zeros, to a multiple of 4.
    void read(const Grid &head) const {
        for (int c = 0; c < value_dim; c += TILE) {
            load_rows(head.at(0, c), key_dim, min(TILE, value_dim - c), panel(c), TILE);
            __builtin_memset(panel(c) + key_dim * TILE, 0, (-key_dim & 3) * TILE * sizeof(float));
        }
    }

    void write(const Grid &head) const {
        for (int c = 0; c < value_dim; c += TILE)
            store_rows(head.at(0, c), key_dim, min(TILE, value_dim - c), panel(c), TILE);
    }
};

// out = a b, plus `keep` times itself if ACCUMULATE. a[r][i] is at r * A_ROW + i * A_INNER.
// `inner` is a multiple of 4.
template <int ROWS, int VECTORS, int A_ROW, int A_INNER, bool ACCUMULATE>
MRT_INLINE void multiply_tile(const float *a, const float *b, int64_t b_pitch, int inner,
                              float *out, int64_t out_pitch, float keep) {
    F32 sum[ROWS][VECTORS];
    MRT_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        MRT_UNROLL
        for (int j = 0; j < VECTORS; ++j)
            sum[r][j] = ACCUMULATE ? load(out + r * out_pitch + j * LANES) * keep : F32{};
    }
    for (int quads = inner / 4; quads > 0; --quads) {
        MRT_UNROLL
        for (int i = 0; i < 4; ++i, a += A_INNER, b += b_pitch) {
            F32 x[VECTORS];
            MRT_UNROLL
            for (int j = 0; j < VECTORS; ++j)
                x[j] = load(b + j * LANES);
            MRT_UNROLL
            for (int r = 0; r < ROWS; ++r) {
                MRT_UNROLL
                for (int j = 0; j < VECTORS; ++j)
                    sum[r][j] = mul_add(x[j], a[r * A_ROW], sum[r][j]);
            }
        }
    }
    MRT_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        MRT_UNROLL
        for (int j = 0; j < VECTORS; ++j)
            store(out + r * out_pitch + j * LANES, sum[r][j]);
    }
}

// The same for a column of tiles, with between() before each. `rows` is a multiple of 4.
template <int VECTORS, int A_ROW, int A_INNER, bool ACCUMULATE, typename Between>
MRT_INLINE void multiply(int rows, const float *a, const float *b, int64_t b_pitch, int inner,
                         float *out, int64_t out_pitch, float keep, const Between &between) {
    int r = 0;
    for (; r < rows / (2 * TILE_ROWS) * (2 * TILE_ROWS); r += TILE_ROWS) {
        between();
        multiply_tile<TILE_ROWS, VECTORS, A_ROW, A_INNER, ACCUMULATE>(
            a + r * A_ROW, b, b_pitch, inner, out + r * out_pitch, out_pitch, keep);
    }
    for (; r < rows; r += 4) {
        between();
        multiply_tile<4, VECTORS, A_ROW, A_INNER, ACCUMULATE>(a + r * A_ROW, b, b_pitch, inner,
                                                              out + r * out_pitch, out_pitch, keep);
    }
}

template <int WIDTH>
MRT_NOINLINE void project_rows(int rows, const float *a, const float *panel, int key_dim,
                               float *out, int64_t out_pitch, Lookahead &ahead) {
    multiply<WIDTH / LANES, KEY_PITCH, 1, false>(rows, a, panel, WIDTH, int(round_up(key_dim, 4)),
                                                 out, out_pitch, 0,
                                                 [&] { ahead.fetch_row(), ahead.fetch_row(); });
}

// The rows of k, then those of q, times a panel of WIDTH columns. Row BLOCK of `out` is q's first.
template <int WIDTH>
inline void project_block(const Block &b, const float *panel, float *out, int64_t out_pitch,
                          Lookahead &ahead) {
    const int rows = int(round_up(b.tokens, 4));
    if (b.outputs && rows == BLOCK)
        return project_rows<WIDTH>(2 * BLOCK, b.k, panel, b.key_dim, out, out_pitch, ahead);
    project_rows<WIDTH>(rows, b.k, panel, b.key_dim, out, out_pitch, ahead);
    if (b.outputs)
        project_rows<WIDTH>(rows, b.q, panel, b.key_dim, out + BLOCK * out_pitch, out_pitch, ahead);
}

// panel = decay panel + k^T u.
MRT_NOINLINE inline void update_panel(const Block &b, const float *u, float *panel, float decay) {
    multiply<TILE_VECTORS, 1, KEY_PITCH, true>(int(round_up(b.key_dim, 4)), b.k, u, b.value_pitch,
                                               int(round_up(b.tokens, 4)), panel, TILE, decay,
                                               [] {});
}

// The products of a block's keys and queries with its keys, which its value heads share.
struct Overlaps {
    static constexpr int WIDTH = min(TILE, BLOCK);

    float keys[MAX_KEY_DIM * WIDTH]; // a panel of k^T
    float products[2 * BLOCK][BLOCK];

    // Also pads the keys with rows of zeros, to a multiple of 4.
    void compute(const Block &b) {
        const int64_t length = round_up(b.key_dim, LANES);
        for (int t = b.tokens; t % 4; ++t)
            __builtin_memset(b.k + t * KEY_PITCH, 0, length * sizeof(float));
        Lookahead none;
        for (int j = 0; j < b.tokens; j += WIDTH) {
            transpose_lines(b.k + j * KEY_PITCH, KEY_PITCH, WIDTH, length, keys, WIDTH);
            project_block<WIDTH>(b, keys, products[0] + j, BLOCK, none);
        }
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
    for (int i = b.tokens; i % 4; ++i)
        __builtin_memset(u + i * pitch, 0, sizeof sum);
}

// `projected` has 2 * BLOCK rows like v's. Uses up v.
MRT_NOINLINE inline void chunk_block(const Block &b, const Overlaps &overlaps, const Panels &state,
                                     float *projected, bool advance, Lookahead &ahead) {
    const Coefficients with(b, overlaps);
    for (int first = 0; first < b.value_dim; first += 2 * VALUE_GRAIN) {
        const int end = min(first + 2 * VALUE_GRAIN, b.value_dim);
        for (int c = first; c < end; c += TILE)
            project_block<TILE>(b, state.panel(c), projected + c, b.value_pitch, ahead);
        if (end - first > VALUE_GRAIN)
            solve_columns<2 * VALUE_GRAIN / LANES>(b, with, projected, first);
        else
            solve_columns<VALUE_GRAIN / LANES>(b, with, projected, first);
        for (int c = (end - 1) / TILE * TILE; c >= first && advance; c -= TILE)
            update_panel(b, b.v + c, state.panel(c), with.from_state[b.tokens - 1]);
    }
}

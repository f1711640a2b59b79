// The convolution where both x and y run along the tokens: vectors do too, and nothing is
// transposed. The results have the bits of conv.h's.
#pragma once

#include "conv.h"

// N vectors of one channel's outputs. `x` is the oldest input of the first.
template <int N, int WIDTH, typename T>
MRT_INLINE void convolve_tokens(const Filter &f, const float *taps, const T *x, T *y) {
    const int width = WIDTH ? WIDTH : f.width;
    F32 sum[N];
    MRT_UNROLL
    for (int i = 0; i < N; ++i)
        sum[i] = splat(taps[width * f.pitch]);
    for (int tap = 0; tap < width; ++tap) {
        MRT_UNROLL
        for (int i = 0; i < N; ++i)
            sum[i] = mul_add(load(x + tap + i * LANES), taps[tap * f.pitch], sum[i]);
    }
    if (f.silu)
        silu(sum);
    MRT_UNROLL
    for (int i = 0; i < N; ++i)
        store(y + i * LANES, sum[i]);
}

constexpr int LINE_VECTORS = 4;
constexpr int LEAST_LINE = LINE_VECTORS * LANES; // tokens

template <int WIDTH, typename T>
MRT_NOINLINE void convolve_lines_of(const Filter &filter, const T *x, int64_t x_pitch, T *y,
                                    int64_t y_pitch, int64_t tokens) {
    constexpr int AHEAD = 2048; // bytes
    const Filter f = filter;
    for (int64_t c = 0; c < f.channels; ++c) {
        const T *from = x + c * x_pitch;
        T *to = y + c * y_pitch;
        for (int64_t next = 0; next < tokens; next += LEAST_LINE) {
            const int64_t t = min(next, tokens - LEAST_LINE); // the last overlaps its neighbour
            for (size_t b = 0; b < LEAST_LINE * sizeof(T); b += 64) {
                prefetch(uintptr_t(from + t) + AHEAD + b);
                prefetch(uintptr_t(to + t) + AHEAD + b);
            }
            convolve_tokens<LINE_VECTORS, WIDTH>(f, f.taps + c, from + t, to + t);
        }
    }
}

// `x` starts W - 1 tokens before `y`, and has its dtype. There are at least LEAST_LINE tokens.
inline void convolve_lines(const Filter &f, const Grid &x, const Grid &y, int64_t tokens) {
    with_dtype(x.dtype, [&](auto type) {
        using T = decltype(type);
        const auto lines = f.width == 4 ? convolve_lines_of<4, T> : convolve_lines_of<0, T>;
        lines(f, reinterpret_cast<const T *>(x.data), x.column, reinterpret_cast<T *>(y.data),
              y.column, tokens);
    });
}

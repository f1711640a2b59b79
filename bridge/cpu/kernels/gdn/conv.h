// The causal convolution of a block of channels, for the op and for the fused layer.
//
// Vectors run along the channels. Every output is the same chain of multiply-adds, oldest tap
// first, so its bits depend on neither the layouts nor how the tokens are divided.
#pragma once

#include "history.h"

// A block's weights as floats: a row for each tap, then one of biases.
struct Filter {
    float *taps;
    int64_t pitch, channels;
    int width;
    bool silu;

    static int64_t floats(int width, int64_t pitch) { return (int64_t(width) + 1) * pitch; }

    // `weight` is [W, C], and `bias` is [1, C] or has no data.
    void fill(const Grid &weight, const Grid &bias) const {
        load_rows(weight, width, channels, taps, pitch);
        float *last = taps + width * pitch;
        if (bias.data)
            return load_rows(bias, 1, channels, last, pitch);
        __builtin_memset(last, 0, round_up(channels, LANES) * sizeof(float));
    }
};

// One token's outputs, N vectors from channel c. `x` is its oldest input row.
template <int N, int WIDTH, typename T>
MRT_INLINE void convolve_vectors(const Filter f, const T *x, int64_t x_pitch, char *y, int dtype,
                                 int64_t c, int64_t count) {
    const int width = WIDTH ? WIDTH : f.width;
    F32 sum[N];
    MRT_UNROLL
    for (int i = 0; i < N; ++i)
        sum[i] = load(f.taps + width * f.pitch + c + i * LANES);
    for (int tap = 0; tap < width; ++tap) {
        MRT_UNROLL
        for (int i = 0; i < N; ++i)
            sum[i] = mul_add(load(f.taps + tap * f.pitch + c + i * LANES),
                             load(x + tap * x_pitch + c + i * LANES, count), sum[i]);
    }
    if (f.silu)
        silu(sum);
    store_vectors(y, dtype, c, sum, count);
}

// `x` starts W - 1 rows before the first output's token. Both have a unit stride along the
// channels.
template <int WIDTH, typename T>
MRT_NOINLINE void convolve_rows(const Filter &filter, const T *x, int64_t x_pitch, const Grid &to,
                                int64_t tokens) {
    constexpr int N = 4;
    const Filter f = filter;
    const Grid y = to;
    for (int64_t t = 0; t < tokens; ++t, x += x_pitch) {
        char *row = y.at(t, 0).data;
        const uintptr_t ahead = uintptr_t(x) + (f.width + 1) * x_pitch * sizeof(T);
        const uintptr_t later = uintptr_t(y.at(t + 2, 0).data);
        int64_t c = 0;
        for (; c + N * LANES <= f.channels; c += N * LANES) {
            MRT_UNROLL
            for (int i = 0; i < N * LANES; i += 16) {
                prefetch(ahead + (c + i) * sizeof(T));
                if (t + 2 < tokens)
                    __builtin_prefetch(
                        reinterpret_cast<void *>(later + (c + i) * float_size(y.dtype)), 1);
            }
            convolve_vectors<N, WIDTH>(f, x, x_pitch, row, y.dtype, c, LANES);
        }
        for (; c < f.channels; c += LANES)
            convolve_vectors<1, 0>(f, x, x_pitch, row, y.dtype, c, f.channels - c);
    }
}

inline void convolve_grid(const Filter &f, const Grid &x, const Grid &y, int64_t tokens) {
    with_dtype(x.dtype, [&](auto type) {
        const auto *data = reinterpret_cast<const decltype(type) *>(x.data);
        if (f.width == 4)
            convolve_rows<4>(f, data, x.row, y, tokens);
        else
            convolve_rows<0>(f, data, x.row, y, tokens);
    });
}

constexpr int SHORT_HISTORY = 4; // a state this short is read whole, as its channels interleave

// The rows of Filter::pitch floats that `convolve` needs as its window.
inline int64_t window_rows(int width, int64_t tokens) {
    return max(width - 1, SHORT_HISTORY) + tokens;
}

// Writes the outputs of tokens first..first + count to `y`, which has a unit stride along channels.
// Inputs are read where they lie if they can be, and otherwise gathered in `window`.
MRT_NOINLINE inline void convolve(const Filter &f, const ConvInputs &in, int64_t first,
                                  int64_t count, const Grid &y, float *window) {
    const int64_t back = f.width - 1;
    const int64_t staged = in.x.column == 1 ? clamp(back - first, 0, count) : count;
    if (staged > 0) {
        float *oldest = window + (window_rows(f.width, 0) - back) * f.pitch;
        const int64_t old = max<int64_t>(back - first, 0); // rows from before the sequence
        if (in.fresh) {
            __builtin_memset(oldest, 0, old * f.pitch * sizeof(float));
        } else if (old > 0) {
            const int64_t rows = in.history <= SHORT_HISTORY && first == 0 ? in.history : old;
            load_rows(in.state.at(in.history - rows, 0), rows, f.channels,
                      oldest - (rows - old) * f.pitch, f.pitch);
        }
        load_rows(in.x.at(first - back + old, 0), back - old + staged, f.channels,
                  oldest + old * f.pitch, f.pitch);
        convolve_grid(f, grid_of(oldest, f.pitch), y, staged);
    }
    if (staged < count)
        convolve_grid(f, in.x.at(first + staged - back, 0), y.at(staged, 0), count - staged);
}

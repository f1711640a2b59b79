// The convolution of one token with four taps, which is what decoding runs. Each weight is used
// once, so it is taken from where it lies. The results have the bits of conv.h's.
#pragma once

#include "history.h"

constexpr int STEP_WIDTH = 4;
constexpr int STEP_VECTORS = 4;
constexpr int STEP_CHANNELS = STEP_VECTORS * LANES;

struct ConvStep {
    Grid weight, bias, x, state, y; // without a bias, its data is null
    bool silu;
};

// With a packed state of four, weights and state both come in quad order, and it is cheaper to
// shuffle the input and the output than those eight.
// PACKED is the length of a packed state, or 0 for the last three rows of one that runs along C.
template <int PACKED>
MRT_INLINE F32 step_vector(const ConvStep &s, int64_t c) {
    F32 taps[STEP_WIDTH], old[PACKED ? PACKED : STEP_WIDTH - 1];
    F32 x = load_any(s.x.data, s.x.dtype, c, LANES), sum = {};
    if (s.bias.data) {
        sum = load_any(s.bias.data, s.bias.dtype, c, LANES);
        sum = PACKED == 4 ? to_quad_order(sum) : sum;
    }
    load_vectors(s.weight.data, s.weight.dtype, c * STEP_WIDTH, taps);
    if constexpr (PACKED == 4) {
        load_vectors(s.state.data, s.state.dtype, c * PACKED, old);
        transpose_quads(taps);
        transpose_quads(old);
        x = to_quad_order(x);
    } else if constexpr (PACKED == 3) {
        load_vectors(s.state.data, s.state.dtype, c * PACKED, old);
        deinterleave(taps);
        deinterleave(old);
    } else {
        deinterleave(taps);
        MRT_UNROLL
        for (int r = 0; r < STEP_WIDTH - 1; ++r)
            old[r] = load_any(s.state.data, s.state.dtype, r * s.state.row + c, LANES);
    }
    MRT_UNROLL
    for (int tap = 0; tap < STEP_WIDTH - 1; ++tap)
        sum = mul_add(taps[tap], old[tap + (PACKED == 4)], sum);
    sum = mul_add(taps[STEP_WIDTH - 1], x, sum);
    return PACKED == 4 ? from_quad_order(sum) : sum;
}

// With FLOATS the dtypes are known, and their branches go.
template <int PACKED, bool FLOATS>
MRT_NOINLINE void step_channels(const ConvStep &step, int64_t channels) {
    ConvStep s = step;
    if (FLOATS)
        s.weight.dtype = s.bias.dtype = s.x.dtype = s.state.dtype = s.y.dtype = FLOAT32;
    constexpr int RUN = 16 * LANES; // channels summed before any is activated, to spare registers
    for (int64_t first = 0; first < channels; first += RUN) {
        const int count = int(min<int64_t>(RUN, channels - first));
        float sums[RUN];
        for (int c = 0; c < count; c += LANES)
            store(sums + c, step_vector<PACKED>(s, first + c));
        for (int c = 0; c < count; c += STEP_CHANNELS) {
            F32 y[STEP_VECTORS];
            MRT_UNROLL
            for (int i = 0; i < STEP_VECTORS; ++i)
                y[i] = load(sums + c + i * LANES);
            if (s.silu)
                silu(y);
            store_vectors(s.y.data, s.y.dtype, first + c, y);
        }
    }
}

// Convolves the first token, and returns how many channels it has done: all but the last few, or
// none if the layouts are not the usual ones. `weight` is [W, C].
MRT_INLINE int64_t convolve_step(const Grid &weight, int width, const Grid &bias, bool silu,
                                 const ConvInputs &in, const Grid &y, int64_t channels) {
    if (width != STEP_WIDTH || !is_packed(weight, width) || in.fresh || in.x.column != 1 ||
        y.column != 1 || (bias.data && bias.column != 1))
        return 0;
    ConvStep s = {weight, bias, in.x, in.state, y, silu};
    const bool floats = weight.dtype == FLOAT32 && in.x.dtype == FLOAT32 && y.dtype == FLOAT32 &&
                        (!bias.data || bias.dtype == FLOAT32);
    channels = channels / STEP_CHANNELS * STEP_CHANNELS;
    if (in.history == 4 && is_packed(in.state, 4)) {
        (floats ? step_channels<4, true> : step_channels<4, false>)(s, channels);
    } else if (in.history == 3 && is_packed(in.state, 3)) {
        (floats ? step_channels<3, true> : step_channels<3, false>)(s, channels);
    } else if (in.state.column == 1) {
        s.state = in.state.at(in.history - (STEP_WIDTH - 1), 0);
        (floats ? step_channels<0, true> : step_channels<0, false>)(s, channels);
    } else {
        return 0;
    }
    return channels;
}

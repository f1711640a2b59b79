// One channel of one sequence in the causal convolution. Every kernel sums the taps by fma, oldest
// first, so that they all give the same bits.
#pragma once

#include "common.h"
#include "params/causal_conv1d.h"
#include "sequence.h"
#include "strand.h"

#define TAPS 4 // filters up to this wide are held in registers, padded in front with zeros

struct ConvChannel {
    Strand tokens; // from the sequence's first
    Strand past;   // from the end of the state, so its indices are negative
    Strand taps;
    bool fresh;
};

inline ConvChannel conv_channel(constant ConvParams &p, const device uchar *x,
                                const device uchar *weight, const device uchar *state,
                                Sequence sequence, long channel) {
    const long first = sequence.row * p.x.stride[0] + sequence.start * p.x.stride[1];
    const long end = sequence.slot * p.state.stride[0] + p.history * p.state.stride[2];
    const ConvChannel result = {strand(x, p.x, first + channel * p.x.stride[2], 1),
                                strand(state, p.state, end + channel * p.state.stride[1], 2),
                                strand(weight, p.weight, channel * p.weight.stride[0], 1),
                                sequence.fresh};
    return result;
}

// The input at a position of the sequence, which is negative for one that the state holds.
inline uint input_bits(ConvChannel channel, int position) {
    if (position >= 0)
        return bits_at(channel.tokens, position);
    return channel.fresh ? 0u : bits_at(channel.past, position);
}

inline int input_dtype(ConvChannel channel, int position) {
    return position >= 0 ? channel.tokens.dtype : channel.past.dtype;
}

inline float input_at(ConvChannel channel, int position) {
    return from_bits(input_bits(channel, position), input_dtype(channel, position));
}

// What a filter of up to TAPS needs before it can start at some position.
struct FilterBits {
    uint taps[TAPS];
    uint before[TAPS - 1];
};

// The position is 0, or at least TAPS - 1, so the inputs before it lie all in the state or all in
// x.
inline FilterBits fetch_filter(ConvChannel channel, int width, int position, bool wanted) {
    const Strand before = position > 0 ? channel.tokens : channel.past;
    const bool has_before = wanted && (position > 0 || !channel.fresh);
    FilterBits bits;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
        const int own = tap + width - TAPS;
        bits.taps[tap] = wanted && own >= 0 ? bits_at(channel.taps, own) : 0u;
        if (tap < TAPS - 1)
            bits.before[tap] =
                has_before && own >= 0 ? bits_at(before, position + tap - (TAPS - 1)) : 0u;
    }
    return bits;
}

struct Filter {
    float taps[TAPS];
    float before[TAPS - 1];
};

inline Filter start_filter(ConvChannel channel, FilterBits bits, int position) {
    Filter filter;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
        filter.taps[tap] = from_bits(bits.taps[tap], channel.taps.dtype);
        if (tap < TAPS - 1)
            filter.before[tap] = from_bits(bits.before[tap], input_dtype(channel, position - 1));
    }
    return filter;
}

// Takes the next input, and returns `sum` plus its output.
inline float advance_filter(thread Filter &filter, int width, float input, float sum) {
#pragma unroll
    for (int tap = 0; tap < TAPS - 1; ++tap) {
        sum = fma(filter.taps[tap], filter.before[tap], sum);
        // An input that has left a narrower filter is dropped: zero times NaN would not be zero.
        const float next = tap < TAPS - 2 ? filter.before[min(tap + 1, TAPS - 2)] : input;
        filter.before[tap] = tap + width >= TAPS ? next : 0.0f;
    }
    return fma(filter.taps[TAPS - 1], input, sum);
}

// Moves the states of `Count` adjacent channels on by the kept tokens. In place this is safe, since
// each input moves towards the front, and is loaded before anything is stored behind it.
template <int Count>
inline void advance_states(constant ConvParams &p, const device uchar *x, const device uchar *state,
                           device uchar *state_out, Sequence sequence, int channel) {
    if (!writes_state(sequence, p.in_place != 0))
        return;
    const device uchar *source = p.in_place ? (const device uchar *)state_out : state;
    const long target = sequence.slot * p.state_out.stride[0] + channel * p.state_out.stride[1];
    for (int first = 0; first < p.history; first += TAPS) {
        const int position = sequence.kept - p.history + first;
        uint bits[Count][TAPS];
#pragma unroll
        for (int c = 0; c < Count; ++c) {
            const ConvChannel from = conv_channel(p, x, x, source, sequence, channel + c);
#pragma unroll
            for (int i = 0; i < TAPS; ++i)
                bits[c][i] = first + i < p.history ? input_bits(from, position + i) : 0u;
        }
#pragma unroll
        for (int i = 0; i < TAPS; ++i) {
            if (first + i >= p.history)
                continue;
            const int dtype = position + i >= 0 ? p.x.dtype : p.state.dtype;
#pragma unroll
            for (int c = 0; c < Count; ++c) {
                const long to =
                    target + c * p.state_out.stride[1] + (first + i) * p.state_out.stride[2];
                if (p.state_out.dtype == FLOAT32)
                    ((device float *)state_out)[to] = from_bits(bits[c][i], dtype);
                else
                    ((device ushort *)state_out)[to] = ushort(bits[c][i]);
            }
        }
    }
}

// A channel of one sequence in the causal convolution, with its neighbours. Every kernel sums the
// taps by fma, oldest first, so that they all give the same bits.
//
// In the usual layout, x is token-major and aligned, the weight is contiguous [C, TAPS] and
// aligned, and they and the state have one dtype.
#pragma once

#include "common/common.h"
#include "common/sequence.h"
#include "common/strided_floats.h"
#include "params.h"

#define TAPS 4 // filters up to this wide are held in registers, padded in front with zeros

struct ConvChannel {
    StridedFloats tokens; // from the sequence's first
    StridedFloats past;   // from the end of the state, so its indices are negative
    StridedFloats taps;
    int width;
    int form; // of the state
    bool fresh;
};

template <int Type>
inline ConvChannel conv_channel(constant ConvParams &p, const device uchar *x,
                                const device uchar *weight, const device uchar *state,
                                Sequence sequence, int channel, int form) {
    const bool usual = Type != ANY_FLOAT;
    const long first = sequence.row * p.x.stride[0] + sequence.start * p.x.stride[1];
    const long end = sequence.slot * p.state.stride[0] + p.history * p.state.stride[2];
    const ConvChannel result = {
        strided_floats<Type>(x, p.x, first + channel * (usual ? 1 : p.x.stride[2]), 1, 2),
        strided_floats<Type>(state, p.state, end + channel * p.state.stride[1], 2, 1),
        strided_floats<Type>(weight, p.weight, channel * (usual ? TAPS : p.weight.stride[0]), 1, 0),
        usual ? TAPS : p.width,
        usual ? form : int(SCATTERED),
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

// The same for `count` neighbours.
inline uint4 inputs_bits(ConvChannel channel, int position, int count) {
    const StridedFloats source = position >= 0 ? channel.tokens : channel.past;
    return position < 0 && channel.fresh ? uint4(0u) : gather_bits(source, position, count);
}

// `sums` plus the outputs of `count` neighbours at a position, for a filter of any width.
inline float4 convolve(ConvChannel channel, int position, int count, float4 sums) {
    ROLLED for (int tap = 0; tap < channel.width; ++tap) {
        const int source = position + tap + 1 - channel.width;
        sums =
            fma(from_bits(gather_bits(channel.taps, tap, count), channel.taps.dtype),
                from_bits(inputs_bits(channel, source, count), input_dtype(channel, source)), sums);
    }
    return sums;
}

// What the filters of four neighbours need before they can start at some position.
struct FilterBits {
    uint4 taps[TAPS];   // in the usual layout by channel, and otherwise by tap
    uint4 before[TAPS]; // as `form` says
    int form;
};

// The position is 0, or at least TAPS - 1, so the inputs before it lie all in the state or all in
// x.
template <int Type>
inline FilterBits fetch_filter(ConvChannel channel, int position, int count) {
    FilterBits bits;
    const int padding = TAPS - channel.width;
    if (Type != ANY_FLOAT)
        channel.taps.step = TAPS * float_size(Type);
    UNROLL for (int i = 0; i < TAPS; ++i) bits.taps[i] =
        i >= padding ? quad_bits<Type>(channel.taps, i - padding, count) : uint4(0u);
    UNROLL for (int i = 0; i < TAPS; ++i) bits.before[i] = uint4(0u);
    bits.form = position > 0 ? int(BY_INPUT) : channel.form;
    if (position == 0 && channel.fresh)
        return bits;
    if (bits.form == BY_CHANNEL) {
        const int size = float_size(Type);
        const StridedFloats source = {channel.past.base, channel.past.start, TAPS * size, 0, Type};
        UNROLL for (int c = 0; c < 4; ++c) bits.before[c] = quad_bits<Type>(source, c - 1, count);
        return bits;
    }
    const StridedFloats source = position > 0 ? channel.tokens : channel.past;
    if (Type != ANY_FLOAT && bits.form == BY_INPUT) {
        UNROLL for (int i = 0; i < TAPS - 1; ++i) bits.before[i] =
            quad_bits<Type>(source, position + i + 1 - TAPS, count);
    } else {
        UNROLL for (int i = 0; i < TAPS - 1; ++i) if (i >= padding) bits.before[i] =
            gather_bits(source, position + i + 1 - TAPS, count);
    }
    return bits;
}

struct Filter {
    float4 taps[TAPS];
    float4 before[TAPS - 1];
    int padding;
};

template <int Type>
inline Filter start_filter(ConvChannel channel, FilterBits bits, int position) {
    Filter filter;
    filter.padding = TAPS - channel.width;
    UNROLL for (int i = 0; i < TAPS; ++i) {
        const float4 taps = from_quad<Type>(bits.taps[i], channel.taps.dtype);
        UNROLL for (int j = 0; j < 4; ++j)
            filter.taps[Type == ANY_FLOAT ? i : j][Type == ANY_FLOAT ? j : i] = taps[j];
    }
    const int dtype = input_dtype(channel, position - 1);
    if (bits.form == BY_CHANNEL) {
        UNROLL for (int c = 0; c < 4; ++c) {
            const float4 inputs = from_quad<Type>(bits.before[c], dtype);
            UNROLL for (int i = 0; i < TAPS - 1; ++i) filter.before[i][c] = inputs[i + 1];
        }
    } else {
        UNROLL for (int i = 0; i < TAPS - 1; ++i) filter.before[i] =
            bits.form == BY_INPUT ? from_quad<Type>(bits.before[i], dtype)
                                  : from_bits(bits.before[i], dtype);
    }
    return filter;
}

// Takes the next inputs, and returns `sums` plus their outputs.
inline float4 advance_filter(thread Filter &filter, float4 inputs, float4 sums) {
    UNROLL for (int tap = 0; tap < TAPS - 1; ++tap) {
        sums = fma(filter.taps[tap], filter.before[tap], sums);
        // An input that has left a narrower filter is dropped: zero times NaN would not be zero.
        const float4 next = tap < TAPS - 2 ? filter.before[min(tap + 1, TAPS - 2)] : inputs;
        filter.before[tap] = tap >= filter.padding ? next : float4(0.0f);
    }
    return fma(filter.taps[TAPS - 1], inputs, sums);
}

// Moves the states of up to four neighbours on by the kept tokens. In place this is safe, since
// each input moves towards the front, and is loaded before anything is stored behind it.
// `form` is that of the output state.
template <int Type, int Most>
inline void advance_states(constant ConvParams &p, int form, const device uchar *x,
                           const device uchar *state, device uchar *state_out, Sequence sequence,
                           int channel, int count) {
    if (!writes_state(sequence, p.in_place != 0))
        return;
    const bool usual = Type != ANY_FLOAT;
    const device uchar *source = p.in_place ? (const device uchar *)state_out : state;
    const ConvChannel from = conv_channel<Type>(p, x, x, source, sequence, channel, SCATTERED);
    const StridedFloats to = strided_floats<Type>(
        x, p.state_out, sequence.slot * p.state_out.stride[0] + channel * p.state_out.stride[1], 2,
        1);
    ROLLED for (int first = 0; first < p.history; first += TAPS) {
        const int position = sequence.kept - p.history + first;
        const int last = min(TAPS, p.history - first) - 1;
        uint4 bits[TAPS];
        UNROLL for (int i = 0; i < TAPS; ++i) bits[i] =
            inputs_bits(from, position + min(i, last), count);
        if (usual && form == BY_CHANNEL) {
            UNROLL for (int c = 0; c < Most; ++c)
                store_quad_bits<Type>(state_out + (to.start + c * to.gap),
                                      uint4(bits[0][c], bits[1][c], bits[2][c], bits[3][c]));
            return;
        }
        UNROLL for (int i = 0; i < TAPS; ++i) {
            if (i > last)
                break;
            device uchar *at = state_out + (to.start + (first + i) * to.step);
            if (usual && Most == 4 && form == BY_INPUT) {
                store_quad_bits<Type>(at, bits[i]);
                continue;
            }
            UNROLL for (int c = 0; c < Most; ++c) {
                if (c < count && to.dtype == FLOAT32)
                    *(device float *)(at + c * to.gap) =
                        from_bits(bits[i][c], input_dtype(from, position + i));
                else if (c < count)
                    *(device ushort *)(at + c * to.gap) = ushort(bits[i][c]);
            }
        }
    }
}

// The causal convolution of long token-major sequences that cannot be read by vectors: any number
// of channels, at any address. Adjacent lanes take adjacent channels, so single elements still make
// whole runs of memory. Runs of tokens are as in causal_conv1d.metal, and W <= TAPS.
#include "common/common.h"
#include "common/gates.h"
#include "conv_channel.h"
#include "conv_output.h"
#include "token_runs.h"

#define EACH 2  // channels for a thread, 32 apart
#define AHEAD 8 // tokens that a thread loads at a time

// One channel's filter. Taps before the first of a narrow filter are unused.
struct LaneFilter {
    float taps[TAPS], before[TAPS - 1];
    float bias;
};

inline LaneFilter start_lane(ConvChannel channel, int first, float bias) {
    const int padding = TAPS - channel.width;
    LaneFilter filter;
    filter.bias = bias;
#pragma unroll
    for (int i = 0; i < TAPS; ++i)
        filter.taps[i] = value_at(channel.taps, max(i - padding, 0));
#pragma unroll
    for (int i = 0; i < TAPS - 1; ++i) {
        const int position = first + i - (TAPS - 1);
        const uint bits = i >= padding ? input_bits(channel, position) : 0u;
        filter.before[i] = from_bits(bits, input_dtype(channel, position));
    }
    return filter;
}

inline float advance_lane(thread LaneFilter &filter, int padding, float input) {
    float sum = filter.bias;
#pragma unroll
    for (int i = 0; i < TAPS - 1; ++i) {
        if (i >= padding)
            sum = fma(filter.taps[i], filter.before[i], sum);
        filter.before[i] = i < TAPS - 2 ? filter.before[min(i + 1, TAPS - 2)] : input;
    }
    return fma(filter.taps[TAPS - 1], input, sum);
}

// Loads up to AHEAD tokens from element `from` of x, for the channels that lie before `spare`.
template <int Type>
inline void fetch_lanes(thread uint *bits, const device uchar *x, long from, long step, int tokens,
                        int spare) {
    const int size = float_size(Type);
#pragma unroll
    for (int t = 0; t < AHEAD; ++t, from += step) {
#pragma unroll
        for (int c = 0; c < EACH; ++c)
            if (t < tokens && 32 * c < spare)
                bits[t * EACH + c] = load_bits(x + (from + 32 * c) * size, Type);
    }
}

// Only the dtypes of x and y are fixed. Both have a unit stride along the channels.
template <int Type, int Out, bool Silu>
KERNEL void conv_lanes(constant ConvRunParams &p, const device uchar *x, const device uchar *weight,
                       const device uchar *bias, const device uchar *state, device uchar *advanced,
                       const device int *offsets, const device int *lengths,
                       const device int *slots, const device int *fresh, const device int *keep,
                       device uchar *y, Place at) {
    constant ConvParams &conv = p.conv;
    const Run run = run_at(conv.batch, p.runs, offsets, lengths, slots, fresh, keep, at);
    const Sequence sequence = run.sequence;
    const int channel = int((at.group.y * at.threads + at.simd * 32u) * EACH + at.lane);
    const int spare = conv.channels - channel;
    if (spare <= 0 || sequence.length < p.only_from)
        return;
    const long x_step = conv.x.stride[1], y_step = conv.y.stride[1];
    const long start = sequence.row * conv.y.stride[0] + sequence.start * y_step + channel;

    if (run.first < run.last) {
        long from =
            sequence.row * conv.x.stride[0] + (sequence.start + run.first) * x_step + channel;
        long to = start + run.first * y_step;
        uint ahead[AHEAD * EACH] = {};
        fetch_lanes<Type>(ahead, x, from, x_step, run.last - run.first, spare);
        const device uchar *past = conv.in_place ? (const device uchar *)advanced : state;
        LaneFilter filters[EACH];
#pragma unroll
        for (int c = 0; c < EACH; ++c) {
            const int own = channel + (32 * c < spare ? 32 * c : 0);
            filters[c] = start_lane(
                conv_channel<ANY_FLOAT>(conv, x, weight, past, sequence, own, SCATTERED), run.first,
                conv.bias.present ? value_at(strand(bias, conv.bias, 0, 0), own) : 0.0f);
        }
#pragma unroll(1)
        for (int left = run.last - run.first; left > 0; left -= AHEAD) {
            float inputs[AHEAD * EACH];
#pragma unroll
            for (int i = 0; i < AHEAD * EACH; ++i)
                inputs[i] = from_bits(ahead[i], Type);
            from += AHEAD * x_step;
            fetch_lanes<Type>(ahead, x, from, x_step, left - AHEAD, spare);
#pragma unroll
            for (int t = 0; t < AHEAD; ++t, to += y_step) {
                if (t >= left)
                    break;
#pragma unroll
                for (int c = 0; c < EACH; ++c) {
                    const float sum =
                        advance_lane(filters[c], TAPS - conv.width, inputs[t * EACH + c]);
                    const float output = Silu ? silu(sum) : sum;
                    if (32 * c < spare)
                        store_output<Out>(y, to + 32 * c, output);
                }
            }
        }
    }
#pragma unroll(1)
    for (int c = 0; !p.only_from && c < min(32 * EACH, spare); c += 32) {
#pragma unroll(1)
        for (int i = 0; i < zero_count(run); ++i)
            store_output<Out>(y, start + zero_position(run, i) * y_step + c, 0.0f);
        if (run.leads)
            advance_states<ANY_FLOAT, 1>(conv, SCATTERED, x, state, advanced, sequence, channel + c,
                                         1);
    }
}

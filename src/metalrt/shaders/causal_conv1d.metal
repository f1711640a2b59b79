// The causal convolution. A run is at least W - 1 tokens, so only a sequence's leading run reads
// its state, and the same threadgroup can then advance it.
#include "common.h"
#include "conv_channel.h"
#include "gates.h"
#include "token_runs.h"

#define AHEAD 8 // tokens that a thread loads at a time

// The outputs of `count` neighbouring channels, from element `at` of y.
template <int Out>
inline void store_outputs(constant ConvParams &p, device uchar *y, long at, float4 sums,
                          int count) {
    if (Out == FLOAT32)
        store4((device float *)y + at, sums);
    if (Out == FLOAT16)
        store4((device half *)y + at, sums);
    if (Out == BFLOAT16)
        store4((device bf16 *)y + at, sums);
#pragma unroll
    for (int c = 0; c < 4; ++c)
        if (Out == ANY_FLOAT && c < count)
            store_any(y, p.y.dtype, at + c * p.y.stride[2], sums[c]);
}

// For token-major arrays and W <= TAPS. A thread takes four channels through the run.
template <int Type, int Out>
KERNEL void conv_rows(constant ConvRunParams &p, const device uchar *x, const device uchar *weight,
                      const device uchar *bias, const device uchar *state, device uchar *state_out,
                      const device int *offsets, const device int *lengths, const device int *slots,
                      const device int *fresh, const device int *keep, device uchar *y, Place at) {
    constant ConvParams &conv = p.conv;
    const Run run = run_at(conv.batch, p.runs, offsets, lengths, slots, fresh, keep, at);
    const Sequence sequence = run.sequence;
    const int channel = int(at.group.y * at.threads + at.index) * 4;
    if (channel >= conv.channels || sequence.length < p.only_from)
        return;
    const int count = Type == ANY_FLOAT ? min(4, conv.channels - channel) : 4;
    const long to = sequence.row * conv.y.stride[0] + sequence.start * conv.y.stride[1] +
                    channel * conv.y.stride[2];

    if (conv.outputs && run.first < run.last) {
        const device uchar *past = conv.in_place ? (const device uchar *)state_out : state;
        const ConvChannel source = conv_channel<Type>(conv, x, weight, past, sequence, channel);
        const FilterBits filter_bits = fetch_filter<Type>(source, run.first, count);
        const uint4 bias_bits = conv.bias.present
                                    ? gather_bits(strand(bias, conv.bias, 0, 0), channel, count)
                                    : uint4(0u);
        uint4 ahead[AHEAD];
#pragma unroll
        for (int t = 0; t < AHEAD; ++t)
            ahead[t] = quad_bits<Type>(source.tokens, min(run.first + t, run.last - 1), count);

        Filter filter = start_filter<Type>(source, filter_bits, run.first);
        const float4 offset = from_bits(bias_bits, conv.bias.dtype);
#pragma unroll(1)
        for (int first = run.first; first < run.last; first += AHEAD) {
            uint4 bits[AHEAD];
#pragma unroll
            for (int t = 0; t < AHEAD; ++t)
                bits[t] = ahead[t];
            if (first + AHEAD < run.last) {
#pragma unroll
                for (int t = 0; t < AHEAD; ++t)
                    ahead[t] =
                        quad_bits<Type>(source.tokens, min(first + AHEAD + t, run.last - 1), count);
            }
#pragma unroll
            for (int t = 0; t < AHEAD; ++t) {
                if (first + t >= run.last)
                    break;
                const float4 inputs = from_quad<Type>(bits[t], source.tokens.dtype);
                const float4 sums = advance_filter(filter, inputs, offset);
                store_outputs<Out>(conv, y, to + (first + t) * conv.y.stride[1],
                                   conv.silu ? silu(sums) : sums, count);
            }
        }
    }
    if (p.only_from)
        return;
#pragma unroll(1)
    for (int i = 0; conv.outputs && i < zero_count(run); ++i)
        store_outputs<Out>(conv, y, to + zero_position(run, i) * conv.y.stride[1], float4(0.0f),
                           count);
    if (run.leads)
        advance_states<Type, 4>(conv, x, state, state_out, sequence, channel, count);
}

#define SIDE 32      // channels and tokens in a tile
#define CELLS_EACH 8 // for each of 128 threads

struct ConvTile {
    // An odd row length serves either direction without bank conflicts.
    float inputs[SIDE][SIDE + TAPS - 1];
    float taps[SIDE][TAPS + 1];
};

// Cell i of a thread, as (channel, token). Adjacent lanes take adjacent elements of the array.
inline int2 tile_cell(constant Operand &array, int i, Place at) {
    const int slow = int(at.simd) * CELLS_EACH + i;
    return array.stride[1] == 1 ? int2(slow, int(at.lane)) : int2(int(at.lane), slow);
}

// Any layouts and any width, through threadgroup memory, TAPS taps at a time.
KERNEL void conv_tiles(constant ConvRunParams &p, const device uchar *x, const device uchar *weight,
                       const device uchar *bias, const device uchar *state, device uchar *state_out,
                       const device int *offsets, const device int *lengths,
                       const device int *slots, const device int *fresh, const device int *keep,
                       device uchar *y, threadgroup ConvTile &tile, Place at) {
    constant ConvParams &conv = p.conv;
    const Run run = run_at(conv.batch, p.runs, offsets, lengths, slots, fresh, keep, at);
    const Sequence sequence = run.sequence;
    if (sequence.length < p.only_from)
        return;
    const device uchar *past = conv.in_place ? (const device uchar *)state_out : state;
    const int base = int(at.group.y) * SIDE;
    const int channels = min(SIDE, conv.channels - base);
    const long to = sequence.row * conv.y.stride[0] + sequence.start * conv.y.stride[1] +
                    base * conv.y.stride[2];
    // Each SIMD group fetches one tap for every channel, and one of the inputs past the tile's
    // edge.
    const int own = min(int(at.lane), channels - 1);
    const int edge = int(at.simd);
    const ConvChannel mine = conv_channel<ANY_FLOAT>(conv, x, weight, past, sequence, base + own);

    for (int first = run.first; conv.outputs && first < run.last; first += SIDE) {
        const int tokens = min(SIDE, run.last - first);
        float sums[CELLS_EACH];
#pragma unroll
        for (int i = 0; i < CELLS_EACH; ++i) {
            const int channel = base + min(tile_cell(conv.y, i, at).x, channels - 1);
            sums[i] = conv.bias.present ? value_at(strand(bias, conv.bias, 0, 0), channel) : 0.0f;
        }
        for (int tap = 0; tap < conv.width; tap += TAPS) {
            const int taps = min(TAPS, conv.width - tap);
            const int origin = first + tap - (conv.width - 1);
            const int last = origin + tokens + taps - 2;
            uint bits[CELLS_EACH];
#pragma unroll
            for (int i = 0; i < CELLS_EACH; ++i) {
                const int2 cell = tile_cell(conv.x, i, at);
                const int channel = base + min(cell.x, channels - 1);
                bits[i] =
                    input_bits(conv_channel<ANY_FLOAT>(conv, x, weight, past, sequence, channel),
                               min(origin + cell.y, last));
            }
            const uint tap_bits = bits_at(mine.taps, tap + min(edge, taps - 1));
            const int past_edge = min(origin + SIDE + edge, last);
            const float beyond =
                from_bits(input_bits(mine, past_edge), input_dtype(mine, past_edge));
            tile.taps[at.lane][edge] = from_bits(tap_bits, mine.taps.dtype);
            if (edge < TAPS - 1)
                tile.inputs[at.lane][SIDE + edge] = beyond;
#pragma unroll
            for (int i = 0; i < CELLS_EACH; ++i) {
                const int2 cell = tile_cell(conv.x, i, at);
                tile.inputs[cell.x][cell.y] =
                    from_bits(bits[i], input_dtype(mine, min(origin + cell.y, last)));
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
            for (int i = 0; i < CELLS_EACH; ++i) {
                const int2 cell = tile_cell(conv.y, i, at);
#pragma unroll
                for (int j = 0; j < TAPS; ++j)
                    if (j < taps)
                        sums[i] =
                            fma(tile.taps[cell.x][j], tile.inputs[cell.x][cell.y + j], sums[i]);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        }
#pragma unroll
        for (int i = 0; i < CELLS_EACH; ++i) {
            const int2 cell = tile_cell(conv.y, i, at);
            if (cell.x < channels && cell.y < tokens)
                store_any(y, conv.y.dtype,
                          to + (first + cell.y) * conv.y.stride[1] + cell.x * conv.y.stride[2],
                          conv.silu ? silu(sums[i]) : sums[i]);
        }
    }
    if (p.only_from || int(at.lane) >= channels)
        return;
    for (int i = edge; conv.outputs && i < zero_count(run); i += TAPS)
        store_any(y, conv.y.dtype,
                  to + zero_position(run, i) * conv.y.stride[1] + own * conv.y.stride[2], 0.0f);
    if (run.leads && at.simd == 0)
        advance_states<ANY_FLOAT, 1>(conv, x, state, state_out, sequence, base + own, 1);
}

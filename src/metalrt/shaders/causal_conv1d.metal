// The causal convolution. A run is at least W - 1 tokens, so only a sequence's leading run reads
// its state, and the same threadgroup can then advance it.
#include "common.h"
#include "conv_channel.h"
#include "gates.h"
#include "token_runs.h"

// Token-major rows and W <= TAPS. A thread takes four channels, and loads `Ahead` tokens at a time.
template <typename T, typename Out, int Ahead>
KERNEL void conv_rows(constant ConvRunParams &p, const device T *x, const device uchar *weight,
                      const device uchar *bias, const device uchar *state, device uchar *state_out,
                      const device int *offsets, const device int *lengths, const device int *slots,
                      const device int *fresh, const device int *keep, device Out *y, Place at) {
    constant ConvParams &conv = p.conv;
    const Run run = run_at(conv.batch, p.runs, offsets, lengths, slots, fresh, keep, at);
    const Sequence sequence = run.sequence;
    const int channel = int(at.group.y * at.threads + at.index) * 4;
    if (channel >= conv.channels || sequence.length < p.only_from)
        return;
    const device uchar *bytes = (const device uchar *)x;
    const long from = sequence.row * conv.x.stride[0] + sequence.start * conv.x.stride[1] + channel;
    const long to = sequence.row * conv.y.stride[0] + sequence.start * conv.y.stride[1] + channel;

    if (conv.outputs && run.first < run.last) {
        const device uchar *past = conv.in_place ? (const device uchar *)state_out : state;
        Filter filters[4];
        float4 offset = float4(0.0f);
        if (p.packed_taps && !run.leads) {
#pragma unroll
            for (int c = 0; c < 4; ++c) {
                const float4 taps = load4((const device T *)weight + long(channel + c) * TAPS);
#pragma unroll
                for (int tap = 0; tap < TAPS; ++tap)
                    filters[c].taps[tap] = taps[tap];
            }
#pragma unroll
            for (int tap = 0; tap < TAPS - 1; ++tap) {
                const float4 inputs =
                    load4(x + from + (run.first + tap - (TAPS - 1)) * conv.x.stride[1]);
#pragma unroll
                for (int c = 0; c < 4; ++c)
                    filters[c].before[tap] = inputs[c];
            }
        } else {
            FilterBits bits[4];
#pragma unroll
            for (int c = 0; c < 4; ++c)
                bits[c] =
                    fetch_filter(conv_channel(conv, bytes, weight, past, sequence, channel + c),
                                 conv.width, run.first, true);
#pragma unroll
            for (int c = 0; c < 4; ++c)
                filters[c] =
                    start_filter(conv_channel(conv, bytes, weight, past, sequence, channel + c),
                                 bits[c], run.first);
        }
        if (conv.bias.present) {
#pragma unroll
            for (int c = 0; c < 4; ++c)
                offset[c] = value_at(strand(bias, conv.bias, 0, 0), channel + c);
        }

        for (int first = run.first; first < run.last; first += Ahead) {
            float4 inputs[Ahead];
#pragma unroll
            for (int t = 0; t < Ahead; ++t)
                inputs[t] = load4(x + from + min(first + t, run.last - 1) * conv.x.stride[1]);
#pragma unroll
            for (int t = 0; t < Ahead; ++t) {
                float4 sums;
#pragma unroll
                for (int c = 0; c < 4; ++c) {
                    const float sum =
                        advance_filter(filters[c], conv.width, inputs[t][c], offset[c]);
                    sums[c] = conv.silu ? silu(sum) : sum;
                }
                if (first + t < run.last)
                    store4(y + to + (first + t) * conv.y.stride[1], sums);
            }
        }
    }
    if (p.only_from)
        return;
    for (int i = 0; conv.outputs && i < zero_count(run); ++i)
        store4(y + to + zero_position(run, i) * conv.y.stride[1], float4(0.0f));
    if (run.leads)
        advance_states<4>(conv, bytes, state, state_out, sequence, channel);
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
    const ConvChannel mine = conv_channel(conv, x, weight, past, sequence, base + own);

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
                bits[i] = input_bits(conv_channel(conv, x, weight, past, sequence, channel),
                                     min(origin + cell.y, last));
            }
            const uint tap_bits = bits_at(mine.taps, tap + min(edge, taps - 1));
            const float beyond = input_at(mine, min(origin + SIDE + edge, last));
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
        advance_states<1>(conv, x, state, state_out, sequence, base + own);
}

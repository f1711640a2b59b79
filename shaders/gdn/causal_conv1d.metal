// The causal convolution. A run is at least W - 1 tokens, so only a sequence's leading run reads
// its state, and the same threadgroup can then advance it.
#include "common/common.h"
#include "common/gates.h"
#include "conv_channel.h"
#include "conv_output.h"
#include "token_runs.h"

#define AHEAD 8 // tokens that a thread loads at a time

template <bool Silu>
inline float4 activated(float4 sums) {
    return Silu ? silu(sums) : sums;
}

// A run's outputs with the filters in registers, while the next tokens are on their way.
template <int Type, int Out, bool Silu>
inline void filter_run(constant ConvParams &p, ConvChannel source, uint4 bias_bits, Run run,
                       int count, device uchar *y, long to) {
    const FilterBits filter_bits = fetch_filter<Type>(source, run.first, count);
    uint4 ahead[AHEAD];
    UNROLL for (int t = 0; t < AHEAD; ++t) ahead[t] =
        quad_bits<Type>(source.tokens, min(run.first + t, run.last - 1), count);
    Filter filter = start_filter<Type>(source, filter_bits, run.first);
    const float4 bias = from_bits(bias_bits, p.bias.dtype);

    // Running positions spare a 64-bit multiplication for each access.
    StridedFloats next = source.tokens;
    next.start += (run.first + AHEAD) * next.step;
    to += run.first * p.y.stride[1];
    ROLLED for (int left = run.last - run.first; left > 0; left -= AHEAD) {
        uint4 bits[AHEAD];
        UNROLL for (int t = 0; t < AHEAD; ++t) bits[t] = ahead[t];
        UNROLL for (int t = 0; t < AHEAD; ++t) {
            if (t + AHEAD < left)
                ahead[t] = quad_bits<Type>(next, 0, count);
            next.start += next.step;
        }
        UNROLL for (int t = 0; t < AHEAD; ++t) {
            if (t >= left)
                break;
            const float4 sums = advance_filter(filter, from_quad<Type>(bits[t], next.dtype), bias);
            store_outputs<Out>(p, y, to, activated<Silu>(sums), count);
            to += p.y.stride[1];
        }
    }
}

// For the usual layout, short sequences and wide filters. A thread takes four channels through
// the run.
template <int Type, int Out, bool Silu>
KERNEL void conv_rows(constant ConvRunParams &p, const device uchar *x, const device uchar *weight,
                      const device uchar *bias, const device uchar *state, device uchar *advanced,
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
        const device uchar *past = conv.in_place ? (const device uchar *)advanced : state;
        const ConvChannel source =
            conv_channel<Type>(conv, x, weight, past, sequence, channel, p.state_form);
        const StridedFloats biases = strided_floats(bias, conv.bias, 0, 0);
        const uint4 bias_bits = conv.bias.present ? gather_bits(biases, channel, count) : uint4(0u);
        if (source.width <= TAPS) {
            filter_run<Type, Out, Silu>(conv, source, bias_bits, run, count, y, to);
        } else {
            for (int t = run.first; t < run.last; ++t)
                store_outputs<Out>(conv, y, to + t * conv.y.stride[1],
                                   activated<Silu>(convolve(source, t, count,
                                                            from_bits(bias_bits, conv.bias.dtype))),
                                   count);
        }
    }
    if (p.only_from)
        return;
    ROLLED for (int i = 0; conv.outputs && i < zero_count(run); ++i) store_outputs<Out>(
        conv, y, to + zero_position(run, i) * conv.y.stride[1], float4(0.0f), count);
    if (run.leads)
        advance_states<Type, 4>(conv, p.state_out_form, x, state, advanced, sequence, channel,
                                count);
}

#define SIDE 32      // channels and tokens in a tile
#define CELLS_EACH 8 // for each of 128 threads

// An odd row length serves either direction without bank conflicts.
struct ConvTile {
    float inputs[SIDE][TAPS - 1 + SIDE];
    float outputs[SIDE][SIDE + 1];
};

// A thread's cells of a tile. Adjacent lanes take adjacent elements of the array.
struct ConvCells {
    bool by_channel;    // its cells are of one token, and otherwise of one channel
    int channel, token; // of the first
    int count;          // inside the array
    long first, step;   // in elements, from the tile's corner
};

inline ConvCells cells_of(constant Operand &array, int channels, int tokens, Place at) {
    const int lane = int(at.lane);
    const int skipped = int(at.simd) * CELLS_EACH; // the cells of earlier SIMD groups
    ConvCells cells;
    cells.by_channel = array.stride[1] == 1;
    cells.channel = cells.by_channel ? skipped : lane;
    cells.token = cells.by_channel ? lane : skipped;
    const bool inside = lane < (cells.by_channel ? tokens : channels);
    cells.count = inside ? (cells.by_channel ? channels : tokens) - skipped : 0;
    cells.first = cells.token * array.stride[1] + cells.channel * array.stride[2];
    cells.step = array.stride[cells.by_channel ? 2 : 1];
    return cells;
}

// Both of these spare a whole tile the test of each cell. `at` is the first cell's element.
template <int Type>
inline void load_cells(threadgroup ConvTile &tile, const device uchar *x, long at,
                       ConvCells cells) {
    const int size = float_size(Type);
    const StridedFloats source = {x, at * size, cells.step * size, 0, Type};
    uint bits[CELLS_EACH];
    if (cells.count >= CELLS_EACH) {
        UNROLL for (int i = 0; i < CELLS_EACH; ++i) bits[i] = bits_at(source, i);
    } else {
        UNROLL for (int i = 0; i < CELLS_EACH; ++i) bits[i] =
            i < cells.count ? bits_at(source, i) : 0u;
    }
    threadgroup float *target = tile.inputs[cells.channel] + TAPS - 1 + cells.token;
    const int step = cells.by_channel ? TAPS - 1 + SIDE : 1;
    UNROLL for (int i = 0; i < CELLS_EACH; ++i) target[i * step] = from_bits(bits[i], Type);
}

template <int Out>
inline void store_cells(threadgroup ConvTile &tile, device uchar *y, long at, ConvCells cells) {
    const threadgroup float *source = tile.outputs[cells.channel] + cells.token;
    const int step = cells.by_channel ? SIDE + 1 : 1;
    if (cells.count >= CELLS_EACH) {
        UNROLL for (int i = 0; i < CELLS_EACH; ++i)
            store_output<Out>(y, at + i * cells.step, source[i * step]);
        return;
    }
    ROLLED for (int i = 0; i < cells.count; ++i)
        store_output<Out>(y, at + i * cells.step, source[i * step]);
}

// For long sequences in other layouts, such as channel-major, and W <= TAPS. Tiles turn through
// threadgroup memory. Only the dtypes of x and y are fixed.
template <int Type, int Out, bool Silu>
KERNEL void conv_tiles(constant ConvRunParams &p, const device uchar *x, const device uchar *weight,
                       const device uchar *bias, const device uchar *state, device uchar *advanced,
                       const device int *offsets, const device int *lengths,
                       const device int *slots, const device int *fresh, const device int *keep,
                       device uchar *y, threadgroup ConvTile &tile, Place at) {
    constant ConvParams &conv = p.conv;
    const Run run = run_at(conv.batch, p.runs, offsets, lengths, slots, fresh, keep, at);
    const Sequence sequence = run.sequence;
    if (sequence.length < p.only_from)
        return;
    const int base = int(at.group.y) * SIDE;
    const int channels = min(SIDE, conv.channels - base);
    const long from = sequence.row * conv.x.stride[0] + sequence.start * conv.x.stride[1] +
                      base * conv.x.stride[2];
    const long to = sequence.row * conv.y.stride[0] + sequence.start * conv.y.stride[1] +
                    base * conv.y.stride[2];
    // For the arithmetic, a lane takes a channel, and a SIMD group some of the tokens.
    const int own = min(int(at.lane), channels - 1);
    const int part = int(at.simd);
    const int padding = TAPS - conv.width;
    const device uchar *past = conv.in_place ? (const device uchar *)advanced : state;
    const ConvChannel mine =
        conv_channel<ANY_FLOAT>(conv, x, weight, past, sequence, base + own, SCATTERED);
    float taps[TAPS];
    UNROLL for (int i = 0; i < TAPS; ++i) taps[i] = value_at(mine.taps, max(i - padding, 0));
    const float offset =
        conv.bias.present ? value_at(strided_floats(bias, conv.bias, 0, 0), base + own) : 0.0f;

    if (part < TAPS - 1 && run.first < run.last) {
        const int position = run.first + part - (TAPS - 1);
        const uint before = part >= padding ? input_bits(mine, position) : 0u;
        tile.inputs[at.lane][part] = from_bits(before, input_dtype(mine, position));
    }

    ROLLED for (int first = run.first; first < run.last; first += SIDE) {
        const int tokens = min(SIDE, run.last - first);
        const ConvCells in = cells_of(conv.x, channels, tokens, at);
        load_cells<Type>(tile, x, from + first * conv.x.stride[1] + in.first, in);
        threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);

        float window[TAPS - 1 + CELLS_EACH];
        UNROLL for (int i = 0; i < TAPS - 1 + CELLS_EACH; ++i) window[i] =
            tile.inputs[at.lane][part * CELLS_EACH + i];
        UNROLL for (int i = 0; i < CELLS_EACH; ++i) {
            float sum = offset;
            UNROLL for (int tap = 0; tap < TAPS; ++tap) if (tap >= padding) sum =
                fma(taps[tap], window[i + tap], sum);
            tile.outputs[at.lane][part * CELLS_EACH + i] = Silu ? silu(sum) : sum;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        // The last SIMD group holds the inputs before the next tile.
        UNROLL for (int i = 0; i < TAPS - 1; ++i) if (part == SIDE / CELLS_EACH - 1)
            tile.inputs[at.lane][i] = window[CELLS_EACH + i];
        const ConvCells out = cells_of(conv.y, channels, tokens, at);
        store_cells<Out>(tile, y, to + first * conv.y.stride[1] + out.first, out);
    }
    if (p.only_from || int(at.lane) >= channels)
        return;
    ROLLED for (int i = part; i < zero_count(run); i += SIDE / CELLS_EACH) store_output<Out>(
        y, to + zero_position(run, i) * conv.y.stride[1] + own * conv.y.stride[2], 0.0f);
    if (run.leads && part == 0)
        advance_states<ANY_FLOAT, 1>(conv, SCATTERED, x, state, advanced, sequence, base + own, 1);
}

// The depthwise causal convolution. A part is one block of channels, for one piece of a sequence.
#include "conv.h"
#include "conv_lines.h"
#include "conv_step.h"
#include "gdn/params.h"
#include "sequences.h"

constexpr int64_t LEAST_PIECE = 64; // tokens

// The block's channels, and the tokens staged at once: memory is read in long runs, and the tile
// stays in the first-level cache.
struct Tile {
    int64_t channels, tokens;
};

Tile choose_tile(const ConvParams &p) {
    const bool along_tokens = p.x.stride[2] != 1 && p.batch.max_tokens > 16;
    if (along_tokens)
        return p.y.stride[2] == 1 ? Tile{64, 64} : Tile{32, 128};
    const int64_t channels = p.width > 16 ? 32 : 1024;
    return {channels, p.outputs && p.y.stride[2] != 1 ? 16 : 8};
}

struct Scratch {
    float *taps, *window, *outputs;

    Scratch(Arena &arena, int width, int64_t pitch, int64_t tokens)
        : taps(arena.take<float>(Filter::floats(width, pitch))),
          window(arena.take<float>(window_rows(width, tokens) * pitch)),
          outputs(arena.take<float>(tokens * pitch)) {}
};

void convolve_piece(const Filter &filter, const ConvInputs &inputs, const Grid &y, int64_t begin,
                    int64_t end, int64_t tile, const Scratch &scratch) {
    // The first outputs need the state, so they go by tiles in any case.
    const int64_t back = filter.width - 1, clear = max(begin, round_up(back, LANES));
    if (inputs.x.row == 1 && y.row == 1 && inputs.x.dtype == y.dtype && end - clear >= LEAST_LINE) {
        convolve_lines(filter, inputs.x.at(clear - back, 0), y.at(clear, 0), end - clear);
        end = clear;
    }
    const bool direct = y.column == 1;
    for (int64_t t = begin, count; t < end; t += count) {
        const bool unstaged = direct && inputs.x.column == 1 && t >= filter.width - 1;
        count = unstaged ? end - t : min(tile, end - t);
        const Grid target = direct ? y.at(t, 0) : grid_of(scratch.outputs, filter.pitch);
        convolve(filter, inputs, t, count, target, scratch.window);
        if (!direct)
            store_rows(y.at(t, 0), count, filter.channels, scratch.outputs, filter.pitch);
    }
}

mrt_status run(Cpu cpu, const ConvParams &p, const void *x, const void *weight, const void *bias,
               const void *state, void *state_out, const int *offsets, const int *lengths,
               const int *slots, const int *fresh, const int *keep, void *y) {
    Sequences sequences(p.batch, offsets, lengths, slots, fresh, keep);
    const int threads = cpu.threads_for(0.8 * sequences.tokens() * p.channels);
    const Tile tile = choose_tile(p);
    const int64_t pitch = tile.channels + 16; // so that rows fall in different cache sets
    Arena size;
    Scratch(size, p.width, pitch, tile.tokens);
    const Workspace workspace(sequences.workspace_bytes(), threads, size.size());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    sequences.prepare(workspace.shared());

    const int64_t blocks = ceil_div(p.channels, tile.channels);
    const int64_t wanted = ceil_div(8 * threads, max<int64_t>(blocks, 1));
    const int64_t pieces = clamp(p.batch.max_tokens / LEAST_PIECE, 1, wanted);

    parallel(threads, p.batch.sequences * pieces * blocks, [&](int64_t part, int thread) {
        const Sequence sequence = sequences[part / (pieces * blocks)];
        const int64_t piece = part / blocks % pieces, channel = part % blocks * tile.channels;
        const int64_t channels = min(tile.channels, p.channels - channel);
        const Grid tokens = grid_of(x, p.x, sequence.row, 1, 2).at(sequence.start, channel);
        const Grid history = grid_of(state, p.state, sequence.slot, 2, 1).at(0, channel);
        const ConvInputs inputs = {tokens, history, p.history, sequence.fresh || !p.history};
        const Grid outputs = grid_of(y, p.y, sequence.row, 1, 2).at(0, channel);

        // Only the first piece reads the state, so it may also replace it.
        const int64_t length =
            max(ceil_div(sequence.length, pieces), max<int64_t>(LEAST_PIECE, p.width));
        const int64_t begin = piece * length, end = min<int64_t>(begin + length, sequence.length);
        const Grid taps = grid_of(weight, p.weight, channel, 1, 0);
        const Grid biases = grid_of(bias, p.bias, channel, 1, 0),
                   to = outputs.at(sequence.start, 0);
        int64_t done = p.outputs && begin < end ? 0 : channels;
        if (done == 0 && sequence.length == 1)
            done = convolve_step(taps, p.width, biases, p.silu, inputs, to, channels);
        if (done < channels) {
            Arena arena(workspace.of(thread));
            const Scratch scratch(arena, p.width, pitch, tile.tokens);
            const Filter filter = {scratch.taps, pitch, channels - done, p.width, p.silu != 0};
            filter.fill(taps.at(0, done), biases.at(0, done));
            convolve_piece(filter, inputs.at(done), to.at(0, done), begin, end, tile.tokens,
                           scratch);
        }
        if (piece == 0 && p.outputs)
            zero_unused(sequence, outputs, channels);
        if (piece == 0 && p.history && writes_state(sequence, p.in_place)) {
            const Grid target = grid_of(state_out, p.state_out, sequence.slot, 2, 1);
            advance_history(inputs, target.at(0, channel), sequence.kept, channels);
        }
    });
    return MRT_OK;
}

// A whole Gated DeltaNet layer. Each block of tokens goes from the convolution through the delta
// rule to the gated norm without leaving the cache.
#include "conv.h"
#include "conv_step.h"
#include "delta_rule.h"
#include "gates.h"
#include "gdn/params.h"

struct Call {
    const LayerParams &p;
    const void *qkv, *z, *a, *b, *conv, *a_log, *dt_bias, *norm, *conv_state;
    void *conv_state_out, *y;
};

// Scales a row by `factor`, the norm's gains and the gate of z, N vectors from column c.
template <int N>
MRT_INLINE void gate_vectors(const float *o, float factor, const float *gains, const Grid &z,
                             const Grid &y, int c, int count, bool sigmoid_gate) {
    F32 x[N];
    load_vectors(z.data, z.dtype, c, x, count);
    if (sigmoid_gate) {
        for (F32 &gate : x)
            gate = sigmoid(gate);
    } else {
        silu(x);
    }
    MRT_UNROLL
    for (int i = 0; i < N; ++i)
        x[i] *= load(o + c + i * LANES) * factor * load(gains + c + i * LANES);
    store_vectors(y.data, y.dtype, c, x, count);
}

class Source {
  public:
    static constexpr bool END_WRITES_SHARED = true; // the conv state of q and k

    Source(const Call &call, const Team &team, Arena &arena)
        : call(call), p(call.p), team(team),
          pitch(round_up(max(p.key_dim, p.value_dim), LANES) + 16),
          taps(arena.take<float>((VALUES + team.size) * Filter::floats(p.width, pitch))),
          window(arena.take<float>(window_rows(p.width, BLOCK) * pitch)),
          gains(arena.take<float>(pitch)),
          steps_once((p.outputs ? team.sequence.length : team.sequence.kept) == 1) {}

    void begin() const {
        for (int h = 0; h < team.size && steps_once; ++h) {
            Lookahead ahead;
            expect(ahead, 0, 1, h);
            ahead.fetch_all();
        }
        for (int run = p.outputs ? QUERIES : KEYS; run < VALUES + team.size && !steps_once; ++run)
            filter(run, 0).fill(weights(run), {});
        if (p.outputs)
            load_rows(grid_of(call.norm, p.norm, 0, 1, 0), 1, p.value_dim, gains, pitch);
    }

    void load_keys(const Block &block, int first) const {
        for (int run = p.outputs ? QUERIES : KEYS; run <= KEYS; ++run) {
            float *rows = run == KEYS ? block.k : block.q;
            for (int t = 0; t < block.tokens && p.key_dim % LANES; ++t)
                store(rows + t * KEY_PITCH + p.key_dim / LANES * LANES, F32{});
            convolve_run(run, first, block.tokens, rows, KEY_PITCH);
            normalize_rows(rows, block.tokens, p.key_dim);
        }
    }

    void load_gates(int first, int count, float *g, float *beta) const {
        load_team_gates(call.a, p.a, team, first, count, g);
        load_team_gates(call.b, p.b, team, first, count, beta);
        float logs[MAX_TEAM * BLOCK];
        store(logs + (team.size * count - 1) / LANES * LANES, F32{});
        for (int h = 0, i = 0; h < team.size; ++h) {
            const int head = team.head(h);
            const float a_log = load_any(call.a_log, p.a_log.dtype, head * p.a_log.stride[0]);
            const float bias = load_any(call.dt_bias, p.dt_bias.dtype, head * p.dt_bias.stride[0]);
            for (int t = 0; t < count; ++t, ++i) {
                logs[i] = a_log;
                g[i] += bias;
            }
        }
        for (int i = 0; i < team.size * count; i += LANES) {
            store(g + i, log_decay_of(load(logs + i), load(g + i)));
            store(beta + i, sigmoid(load(beta + i)));
        }
    }

    void load_values(const Block &block, int first, int h) const {
        convolve_run(VALUES + h, first, block.tokens, block.v, block.value_pitch);
    }

    void store_outputs(const Block &block, int first, int h) const {
        constexpr int N = 4;
        const Sequence &s = team.sequence;
        const Grid z = head_of(call.z, p.z, s.row, team.head(h)).at(s.start + first, 0);
        const Grid y = head_of(call.y, p.y, s.row, team.head(h)).at(s.start + first, 0);
        const int values = p.value_dim, whole = values / LANES * LANES;
        float factors[BLOCK];
        for (int t = 0; t < block.tokens; ++t) {
            float *o = block.o + t * block.value_pitch;
            if (whole < values)
                store(o + whole, load_few(o + whole, values - whole));
            factors[t] = 1.f / __builtin_sqrtf(dot(o, o, values) / values + p.eps);
        }
        for (int t = 0; t < block.tokens; ++t) {
            const float *o = block.o + t * block.value_pitch;
            int c = 0;
            for (; c + N * LANES <= values; c += N * LANES)
                gate_vectors<N>(o, factors[t], gains, z.at(t, 0), y.at(t, 0), c, LANES,
                                p.sigmoid_gate);
            for (; c < values; c += LANES)
                gate_vectors<1>(o, factors[t], gains, z.at(t, 0), y.at(t, 0), c, values - c,
                                p.sigmoid_gate);
        }
    }

    void expect(Lookahead &ahead, int first, int count, int h) const {
        const Sequence &s = team.sequence;
        ahead.add(inputs(VALUES + h).x.at(first, 0), count, p.value_dim);
        if (h == 0)
            ahead.add(inputs(KEYS).x.at(first, 0), count, p.key_dim);
        if (!p.outputs)
            return;
        ahead.add(head_of(call.z, p.z, s.row, team.head(h)).at(s.start + first, 0), count,
                  p.value_dim);
        ahead.add(head_of(call.y, p.y, s.row, team.head(h)).at(s.start + first, 0), count,
                  p.value_dim);
        if (h == team.size - 1)
            ahead.add(inputs(QUERIES).x.at(first, 0), count, p.key_dim);
    }

    void end() const {
        const Sequence &s = team.sequence;
        for (int h = 0; h < team.size && p.outputs; ++h)
            zero_unused(s, head_of(call.y, p.y, s.row, team.head(h)), p.value_dim);
        for (int run = team.leads ? QUERIES : VALUES; run < VALUES + team.size; ++run)
            if (!advances_early(run))
                advance(run);
    }

  private:
    // The team's runs of channels: its queries, its keys, then each head's values.
    enum { QUERIES, KEYS, VALUES };

    int channels(int run) const { return run < VALUES ? p.key_dim : p.value_dim; }

    int64_t first_channel(int run) const {
        if (run < VALUES)
            return int64_t(run * p.key_heads + team.key_head) * p.key_dim;
        return 2 * p.key_heads * p.key_dim + int64_t(team.head(run - VALUES)) * p.value_dim;
    }

    MRT_INLINE Grid weights(int run) const {
        return grid_of(call.conv, p.conv, first_channel(run), 1, 0);
    }

    // For the run's channels from `skipped` on.
    Filter filter(int run, int64_t skipped) const {
        float *rows = taps + run * Filter::floats(p.width, pitch);
        return {rows, pitch, channels(run) - skipped, p.width, true};
    }

    MRT_NOINLINE void convolve_run(int run, int first, int count, float *rows,
                                   int64_t row_pitch) const {
        const Grid to = grid_of(rows, row_pitch);
        const int64_t done = steps_once ? convolve_step(weights(run), p.width, {}, true,
                                                        inputs(run), to, channels(run))
                                        : 0;
        if (steps_once && done < channels(run))
            filter(run, done).fill(weights(run).at(0, done), {});
        if (done < channels(run))
            convolve(filter(run, done), inputs(run).at(done), first, count, to.at(0, done), window);
        if (advances_early(run))
            advance(run);
    }

    // A step's conv state is best replaced while it is in the cache, if no other team reads it.
    bool advances_early(int run) const {
        const bool whole_group = team.size * p.key_heads == p.value_heads;
        return steps_once && (run >= VALUES || (whole_group && (run == KEYS || p.outputs)));
    }

    MRT_NOINLINE void advance(int run) const {
        const Sequence &s = team.sequence;
        if (!p.history || !writes_state(s, p.conv_in_place))
            return;
        const Grid target = grid_of(call.conv_state_out, p.conv_state_out, s.slot, 2, 1);
        advance_history(inputs(run), target.at(0, first_channel(run)), s.kept, channels(run));
    }

    MRT_INLINE ConvInputs inputs(int run) const {
        const Sequence &s = team.sequence;
        const ConvInputs all = {grid_of(call.qkv, p.qkv, s.row, 1, 2).at(s.start, 0),
                                grid_of(call.conv_state, p.conv_state, s.slot, 2, 1), p.history,
                                s.fresh};
        return all.at(first_channel(run));
    }

    const Call &call;
    const LayerParams &p;
    const Team &team;
    const int64_t pitch;
    float *const taps, *const window, *const gains;
    const bool steps_once;
};

mrt_status run(Cpu cpu, const LayerParams &p, const void *qkv, const void *z, const void *a,
               const void *b, const void *conv, const void *a_log, const void *dt_bias,
               const void *norm, const void *conv_state, void *conv_state_out, const float *state,
               float *state_out, const int *offsets, const int *lengths, const int *slots,
               const int *fresh, const int *keep, void *y) {
    const Call call = {p, qkv, z, a, b, conv, a_log, dt_bias, norm, conv_state, conv_state_out, y};
    const Sequences sequences(p.batch, offsets, lengths, slots, fresh, keep);
    return run_rule<Source>(cpu, call, Rule(p, state, state_out), sequences, p.batch.sequences);
}

// The gated delta rule, token by token. A threadgroup takes a slice of V of one head of one
// sequence, and reads and writes its state once. With `Fused` it also does the layer's convolution
// and gating; it only reads the conv state, whose q and k channels other threadgroups need too.
//
// In the usual layout K is Keys, V is whole slices, and q, k and v are aligned. Both states allow
// wide accesses, and have the stride `Line` along whichever of K and V is not dense.
#include "common/common.h"
#include "common/gates.h"
#include "conv_channel.h"
#include "delta_state.h"
#include "params.h"

#define THREADS 128

template <int Keys, int Columns, int Tokens>
struct StepWindow {
    Token<Keys, THREADS / TEAM * Columns> tokens[Tokens];
};

// Four adjacent elements of q, k or v, for each token of a window, on their way from memory.
template <int Tokens>
struct Feed {
    ConvChannel source;
    int count; // of the four, those inside the head
    uint4 bits[Tokens];
    FilterBits filter;
};

template <int Type>
inline ConvChannel plain_source(const device uchar *array, constant Operand &layout,
                                Sequence sequence, int head, int element) {
    const long first = sequence.row * layout.stride[0] + sequence.start * layout.stride[1];
    const StridedFloats tokens =
        strided_floats<Type>(array, layout, first + head * layout.stride[2] + element, 1, 3);
    const ConvChannel source = {tokens, tokens, tokens, 0, SCATTERED, true};
    return source;
}

// Starts the loads. Past the last of the `tokens`, the window repeats it.
template <int Type, bool Fused, int Tokens>
inline void fetch_feed(thread Feed<Tokens> &feed, int first, int tokens) {
    if (feed.count <= 0 || (Fused && feed.source.width > TAPS))
        return;
    UNROLL for (int t = 0; t < Tokens; ++t) feed.bits[t] =
        quad_bits<Type>(feed.source.tokens, first + min(t, tokens - 1), feed.count);
    if (Fused)
        feed.filter = fetch_filter<Type>(feed.source, first, feed.count);
}

// The feed's value for each token, which is zero outside the head.
template <int Type, bool Fused, int Tokens>
inline void finish_feed(thread Feed<Tokens> &feed, int first, int tokens, thread float4 *values) {
    UNROLL for (int t = 0; t < Tokens; ++t) values[t] = float4(0.0f);
    if (feed.count <= 0)
        return;
    Filter filter;
    if (Fused && feed.source.width <= TAPS)
        filter = start_filter<Type>(feed.source, feed.filter, first);
    UNROLL for (int t = 0; t < Tokens; ++t) {
        float4 value;
        if (Fused && feed.source.width > TAPS) {
            value = convolve(feed.source, first + min(t, tokens - 1), feed.count, float4(0.0f));
        } else {
            value = from_quad<Type>(feed.bits[t], feed.source.tokens.dtype);
            if (Fused)
                value = advance_filter(filter, value, float4(0.0f));
        }
        UNROLL for (int i = 0; i < 4; ++i) if (i < feed.count) values[t][i] =
            Fused ? silu(value[i]) : value[i];
    }
}

struct GateBits {
    uint g, beta, a_log, dt_bias;
};

inline uint gate_bits(const device uchar *array, constant Operand &layout, int row, int token,
                      int head) {
    return bits_at(
        strided_floats(array, layout, row * layout.stride[0] + head * layout.stride[2], 1), token);
}

template <int Type, int Keys, int Line, bool AlongK>
inline SharePlace share_place(constant DeltaRuleParams &rule, constant Operand &state, int slot,
                              int head, int row, int column, bool vectors) {
    const bool usual = Type != ANY_FLOAT;
    const long row_step = !usual ? state.stride[2] : AlongK ? 1 : Line;
    const long column_step = !usual ? state.stride[3] : AlongK ? Line : 1;
    const SharePlace place = {slot * state.stride[0] + head * state.stride[1] + row * row_step +
                                  column * column_step,
                              row_step,
                              column_step,
                              usual ? Keys : rule.key_dim - row,
                              usual ? 4 : rule.value_dim - column,
                              usual || vectors};
    return place;
}

// `Tokens` is at least TAPS - 1.
template <int Type, int Keys, int Line, int Columns, int Tokens, bool AlongK, bool Fused>
KERNEL void
delta_steps(constant DeltaStepParams &p, const device uchar *q_from, const device uchar *k_from,
            const device uchar *v_from, const device uchar *g, const device uchar *beta,
            const device float *state, device float *state_out, const device uchar *weight,
            const device uchar *conv_state, const device uchar *a_log, const device uchar *dt_bias,
            const device int *offsets, const device int *lengths, const device int *slots,
            const device int *fresh, const device int *keep, device uchar *o,
            threadgroup StepWindow<Keys, Columns, Tokens> &window, Place at) {
    const bool usual = Type != ANY_FLOAT;
    const int slice_width = THREADS / TEAM * Columns;
    const int feeds_each = (Keys + 127) / 128;
    constant DeltaRuleParams &rule = p.rule;
    const int lane = int(at.lane);
    const int feeder = int(at.simd);
    const int slice = int(at.group.x & ((1u << p.slice_shift) - 1u)) * slice_width;
    if (slice >= rule.value_dim)
        return;
    const int columns = usual ? slice_width : min(slice_width, rule.value_dim - slice);
    const int key_dim = usual ? Keys : rule.key_dim;
    const int key_head = int(at.group.z);
    const int head = rule.tiled ? int(at.group.y) * rule.key_heads + key_head
                                : key_head * p.group_size + int(at.group.y);
    const Sequence sequence = sequence_at(rule.batch, offsets, lengths, slots, fresh, keep,
                                          int(at.group.x >> p.slice_shift), lane);
    const int steps = rule.outputs ? sequence.length : sequence.kept;
    bool stores = writes_state(sequence, rule.in_place != 0);
    const bool works = sequence.length < rule.chunked_from && (steps > 0 || stores);

    const Teammate me = teammate(AlongK, at);
    const int first_column = slice + me.team * Columns;
    StateShare<Keys, Columns> share;
    clear_share(share);
    if (works && !sequence.fresh)
        load_share<AlongK>(share, rule.in_place ? (const device float *)state_out : state,
                           share_place<Type, Keys, Line, AlongK>(rule, rule.state, sequence.slot,
                                                                 head, 4 * me.member, first_column,
                                                                 p.loads_vectors != 0));

    const int own_columns = usual ? Columns : clamped(rule.value_dim - first_column, 0, Columns);
    const int out_type = Fused ? FLOAT32 : usual ? Type : rule.o.dtype;
    const long out = sequence.row * rule.o.stride[0] + head * rule.o.stride[2] + first_column;
    const int answers = rule.outputs && me.member == 0 ? own_columns : 0;

    ROLLED for (int first = 0; works; first += Tokens) {
        const int tokens = min(Tokens, steps - first);
        const bool feeds = tokens > 0 && feeder != GATES;
        const bool has_gates = lane < tokens && feeder == GATES;
        Feed<Tokens> feed[feeds_each];
        GateBits gates = {0u, 0u, 0u, 0u};
        if (feeds) {
            UNROLL for (int i = 0; i < feeds_each; ++i) {
                const int element = 4 * (32 * i + lane);
                const int inside = (feeder == VALUES ? columns : key_dim) - element;
                feed[i].count = usual && inside > 0 ? 4 : clamped(inside, 0, usual ? 0 : 4);
                const int own =
                    feeder == VALUES ? head * rule.value_dim + slice : key_head * key_dim;
                if (Fused)
                    feed[i].source = conv_channel<Type>(
                        p.conv, q_from, weight, conv_state, sequence,
                        feeder * rule.key_heads * key_dim + own + element, p.state_form);
                else if (feeder == VALUES)
                    feed[i].source =
                        plain_source<Type>(v_from, rule.v, sequence, head, slice + element);
                else if (feeder == KEYS)
                    feed[i].source =
                        plain_source<Type>(k_from, rule.k, sequence, key_head, element);
                else
                    feed[i].source =
                        plain_source<Type>(q_from, rule.q, sequence, key_head, element);
                fetch_feed<Type, Fused>(feed[i], first, tokens);
            }
        } else if (has_gates) {
            const int token = sequence.start + first + lane;
            gates.g = gate_bits(g, rule.g, sequence.row, token, head);
            gates.beta = gate_bits(beta, rule.beta, sequence.row, token, head);
            if (Fused) {
                gates.a_log = bits_at(strided_floats(a_log, p.a_log, 0, 0), head);
                gates.dt_bias = bits_at(strided_floats(dt_bias, p.dt_bias, 0, 0), head);
            }
        }

        if (feeds) {
            float4 values[feeds_each][Tokens];
            UNROLL for (int i = 0; i < feeds_each; ++i)
                finish_feed<Type, Fused>(feed[i], first, tokens, values[i]);
            float factors[Tokens];
            UNROLL for (int t = 0; t < Tokens; ++t) factors[t] =
                feeder == QUERIES ? rule.scale : 1.0f;
            if (rule.qk_l2norm && feeder != VALUES) {
                UNROLL for (int t = 0; t < Tokens; ++t) {
                    float squares = 0.0f;
                    UNROLL for (int i = 0; i < feeds_each; ++i) squares =
                        dot_onto(squares, values[i][t], values[i][t]);
                    factors[t] *= l2norm_factor(squares);
                }
            }
            UNROLL for (int i = 0; i < feeds_each; ++i) {
                const int quad = 32 * i + lane;
                if (4 * quad >= (feeder == VALUES ? slice_width : Keys))
                    continue;
                UNROLL for (int t = 0; t < Tokens; ++t) window.tokens[t]
                    .inputs[feeder * (Keys / 4) + quad] = values[i][t] * factors[t];
            }
        } else if (has_gates) {
            window.tokens[lane].gates = decay_and_beta<Fused>(
                from_bits(gates.g, rule.g.dtype), from_bits(gates.beta, rule.beta.dtype),
                from_bits(gates.a_log, p.a_log.dtype), from_bits(gates.dt_bias, p.dt_bias.dtype));
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        ROLLED for (int t = 0;; ++t) {
            if (stores && first + t == sequence.kept) {
                store_share<AlongK>(share, state_out,
                                    share_place<Type, Keys, Line, AlongK>(
                                        rule, rule.state_out, sequence.slot, head, 4 * me.member,
                                        first_column, p.stores_vectors != 0));
                stores = false;
            }
            if (t >= tokens)
                break;
            StepSums<Keys, Columns> sums = member_sums(share, window.tokens[t], me);
            add_by_shuffles(sums, me);
            finish_step(share, sums, window.tokens[t], me, true, answers, o, out_type,
                        out + (sequence.start + first + t) * rule.o.stride[1]);
        }
        if (first + Tokens >= steps)
            break;
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }

    const int gaps_end = !Fused && rule.outputs ? sequence.end - sequence.length : 0;
    ROLLED for (int t = sequence.begin + me.member; t < gaps_end; t += TEAM) {
        const int position = t < sequence.start ? t : t + sequence.length;
        for (int c = 0; c < own_columns; ++c)
            store_any(o, out_type, out + position * rule.o.stride[1] + c, 0.0f);
    }
}

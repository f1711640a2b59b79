// The gated delta rule, token by token. A threadgroup takes a slice of V of one head of one
// sequence, and reads and writes its state once. With `Fused` it also does the layer's convolution
// and gating; it only reads the conv state, whose q and k channels other threadgroups need too.
#include "common.h"
#include "conv_channel.h"
#include "delta_state.h"
#include "gates.h"
#include "params/delta_steps.h"

#define THREADS 128

template <int Keys, int Columns, int Tokens>
struct StepWindow {
    Token<Keys, THREADS / TEAM * Columns> tokens[Tokens];
};

// One element of q, k or v, for each token of a window, on its way from memory.
template <int Tokens>
struct Element {
    ConvChannel source;
    uint bits[Tokens];
    FilterBits filter;
};

// Element `index` of a head, where `channel` is the head's first in the convolution.
template <bool Fused>
inline ConvChannel element_source(constant DeltaStepParams &p, const device uchar *array,
                                  constant Operand &layout, const device uchar *weight,
                                  const device uchar *conv_state, Sequence sequence, int head,
                                  int channel, int index) {
    if (Fused)
        return conv_channel(p.conv, array, weight, conv_state, sequence, channel + index);
    const long first = sequence.row * layout.stride[0] + sequence.start * layout.stride[1];
    const Strand tokens = strand(array, layout, first + head * layout.stride[2] + index, 1);
    const ConvChannel source = {tokens, tokens, tokens, true};
    return source;
}

// Starts the loads for `count` tokens from `first`. The rest of the window is zero.
template <bool Fused, int Tokens>
inline void fetch_element(thread Element<Tokens> &element, ConvChannel source, int width, int first,
                          int count) {
    element.source = source;
#pragma unroll
    for (int t = 0; t < Tokens; ++t)
        element.bits[t] = t < count ? bits_at(source.tokens, first + t) : 0u;
    if (Fused)
        element.filter = fetch_filter(source, width, first, count > 0);
}

// Writes the element of each token to `target`, where tokens are `spacing` floats apart.
template <bool Fused, int Tokens>
inline void publish_element(thread Element<Tokens> &element, int width, int first, int count,
                            threadgroup float *target, int spacing) {
    const ConvChannel source = element.source;
    if (Fused && width > TAPS) {
        for (int t = 0; t < Tokens; ++t) {
            float sum = 0.0f;
            for (int tap = 0; t < count && tap < width; ++tap)
                sum = fma(value_at(source.taps, tap), input_at(source, first + t + tap + 1 - width),
                          sum);
            target[t * spacing] = silu(sum);
        }
        return;
    }
    Filter filter;
    if (Fused)
        filter = start_filter(source, element.filter, first);
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
        const float input = from_bits(element.bits[t], source.tokens.dtype);
        target[t * spacing] = Fused ? silu(advance_filter(filter, width, input, 0.0f)) : input;
    }
}

// `Tokens` is 1 only if no sequence is longer, and otherwise at least TAPS - 1.
template <int Keys, int Columns, int Tokens, bool AlongK, bool Fused>
KERNEL void
delta_steps(constant DeltaStepParams &p, const device uchar *q, const device uchar *k,
            const device uchar *v, const device uchar *g, const device uchar *beta,
            const device float *state, device float *state_out, const device uchar *weight,
            const device uchar *conv_state, const device uchar *a_log, const device uchar *dt_bias,
            const device int *offsets, const device int *lengths, const device int *slots,
            const device int *fresh, const device int *keep, device uchar *o,
            threadgroup StepWindow<Keys, Columns, Tokens> &window, Place at) {
    const int slice_width = THREADS / TEAM * Columns;
    const int keys_each = (Keys + THREADS - 1) / THREADS;
    const int spacing = int(sizeof(window.tokens[0]) / sizeof(float));
    constant DeltaRuleParams &rule = p.rule;
    const int index = int(at.index);
    const int slice = int(at.group.x & ((1u << p.slice_shift) - 1u)) * slice_width;
    const int columns = min(slice_width, rule.value_dim - slice);
    if (columns <= 0)
        return;
    const int key_head = int(at.group.z);
    const int head = rule.tiled ? int(at.group.y) * rule.key_heads + key_head
                                : key_head * p.group_size + int(at.group.y);
    const Sequence sequence = sequence_at(rule.batch, offsets, lengths, slots, fresh, keep,
                                          int(at.group.x >> p.slice_shift), int(at.lane));

    // Whole rows of the slice go out together, THREADS / slice_width tokens at a time.
    const int column = index % slice_width;
    const long out = sequence.row * rule.o.stride[0] + head * rule.o.stride[2] + slice + column;
    const bool writes_outputs = rule.outputs && column < columns;
    if (!Fused && writes_outputs) {
        const int gaps_end = sequence.end - sequence.length;
        for (int t = sequence.begin + index / slice_width; t < gaps_end;
             t += THREADS / slice_width) {
            const int position = t < sequence.start ? t : t + sequence.length;
            store_any(o, rule.o.dtype, out + position * rule.o.stride[1], 0.0f);
        }
    }
    const int steps = rule.outputs ? sequence.length : sequence.kept;
    bool stores = writes_state(sequence, rule.in_place != 0);
    if (sequence.length >= rule.chunked_from || (steps == 0 && !stores))
        return;

    const Teammate me = teammate(AlongK, at);
    const int first_column = slice + me.team * Columns;
    StateShare<Keys, Columns> share;
#pragma unroll
    for (int i = 0; i < Columns * Keys / BAND; ++i)
        share.rows[i % Columns][i / Columns] = float4(0.0f);

    for (int first = 0;; first += Tokens) {
        const int count = min(Tokens, steps - first);
        const int key_channels = rule.key_heads * rule.key_dim;
        Element<Tokens> queries[keys_each], keys[keys_each], values;
#pragma unroll
        for (int i = 0; i < keys_each; ++i) {
            const int row = i * THREADS + index;
            const int channel = key_head * rule.key_dim;
            const int wanted = row < rule.key_dim ? count : 0;
            fetch_element<Fused>(queries[i],
                                 element_source<Fused>(p, q, rule.q, weight, conv_state, sequence,
                                                       key_head, channel, row),
                                 p.conv.width, first, wanted);
            fetch_element<Fused>(keys[i],
                                 element_source<Fused>(p, k, rule.k, weight, conv_state, sequence,
                                                       key_head, key_channels + channel, row),
                                 p.conv.width, first, wanted);
        }
        if (index < slice_width)
            fetch_element<Fused>(
                values,
                element_source<Fused>(p, v, rule.v, weight, conv_state, sequence, head,
                                      2 * key_channels + head * rule.value_dim, slice + index),
                p.conv.width, first, index < columns ? count : 0);

        // The last SIMD group, which has no part of v, takes the gates: a token to a lane.
        const int gated = index - (THREADS - 32);
        const bool has_gates = gated >= 0 && gated < count;
        uint g_bits = 0u, beta_bits = 0u, a_log_bits = 0u, dt_bias_bits = 0u;
        if (has_gates) {
            const int token = sequence.start + first + gated;
            g_bits = bits_at(
                strand(g, rule.g, sequence.row * rule.g.stride[0] + head * rule.g.stride[2], 1),
                token);
            beta_bits =
                bits_at(strand(beta, rule.beta,
                               sequence.row * rule.beta.stride[0] + head * rule.beta.stride[2], 1),
                        token);
            if (Fused) {
                a_log_bits = bits_at(strand(a_log, p.a_log, 0, 0), head);
                dt_bias_bits = bits_at(strand(dt_bias, p.dt_bias, 0, 0), head);
            }
        }

        // The state is asked for last, so that the inputs are prepared while it arrives.
        if (first == 0 && !sequence.fresh)
            load_share<AlongK>(share, rule.in_place ? (const device float *)state_out : state,
                               share_place(rule.state, sequence.slot, head, 4 * me.member,
                                           first_column, rule.key_dim, rule.value_dim,
                                           p.loads_vectors != 0));

#pragma unroll
        for (int i = 0; i < keys_each; ++i) {
            const int row = i * THREADS + index;
            const int wanted = row < rule.key_dim ? count : 0;
            if (row < Keys) {
                publish_element<Fused>(queries[i], p.conv.width, first, wanted,
                                       (threadgroup float *)window.tokens[0].q + row, spacing);
                publish_element<Fused>(keys[i], p.conv.width, first, wanted,
                                       (threadgroup float *)window.tokens[0].k + row, spacing);
            }
        }
        if (index < slice_width)
            publish_element<Fused>(values, p.conv.width, first, index < columns ? count : 0,
                                   window.tokens[0].v + index, spacing);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        if (int(at.simd) * (32 / TEAM) < count)
            weigh_token(window.tokens[min(me.team, Tokens - 1)], me.team < count,
                        rule.qk_l2norm != 0, rule.scale, me);
        if (has_gates) {
            float log_decay = from_bits(g_bits, rule.g.dtype);
            float strength = from_bits(beta_bits, rule.beta.dtype);
            if (Fused) {
                log_decay = -exp(from_bits(a_log_bits, p.a_log.dtype)) *
                            softplus(log_decay + from_bits(dt_bias_bits, p.dt_bias.dtype));
                strength = sigmoid(strength);
            }
            window.tokens[gated].decay = exp(log_decay);
            window.tokens[gated].beta = strength;
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        for (int t = 0;; ++t) {
            if (stores && first + t == sequence.kept) {
                store_share<AlongK>(share, state_out,
                                    share_place(rule.state_out, sequence.slot, head, 4 * me.member,
                                                first_column, rule.key_dim, rule.value_dim,
                                                p.stores_vectors != 0));
                stores = false;
            }
            if (t >= count)
                break;
            delta_step(share, window.tokens[Tokens == 1 ? 0 : t], me);
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);

        for (int t = index / slice_width; writes_outputs && t < count; t += THREADS / slice_width)
            store_any(o, rule.o.dtype, out + (sequence.start + first + t) * rule.o.stride[1],
                      window.tokens[t].o[column]);
        if (Tokens == 1 || first + Tokens >= steps)
            return;
    }
}

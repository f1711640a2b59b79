// The layer's last dispatch. Some threadgroups apply the gated RMS norm, which needs a whole head.
// The others advance the conv state, now that nothing else reads it.
//
// In the usual layout V is at most 128, z, y and norm are aligned, and all these and the
// convolution's arrays have one dtype, but for norm.
#include "common/common.h"
#include "common/gates.h"
#include "conv_channel.h"
#include "token_runs.h"

#define SPAN 128 // columns that a SIMD group covers with four to a lane

// Four columns of a head of o, which is packed. Those past its end are zero.
template <int Type>
inline float4 head_columns(const device float *o, int column, int count) {
    if (Type != ANY_FLOAT)
        return count > 0 ? load4(o + column) : float4(0.0f);
    float4 values;
    UNROLL for (int i = 0; i < 4; ++i) values[i] = i < count ? o[column + i] : 0.0f;
    return values;
}

// One head of a run's tokens, by a SIMD group. `o` is that head of the sequence's first token.
template <int Type, int Tokens>
inline void gated_norm(constant LayerFinishParams &p, const device float *o, const device uchar *z,
                       const device uchar *norm, device uchar *y, Run run, int head, int lane) {
    const bool usual = Type != ANY_FLOAT;
    const Sequence sequence = run.sequence;
    const long from =
        sequence.row * p.z.stride[0] + sequence.start * p.z.stride[1] + head * p.z.stride[2];
    const long to =
        sequence.row * p.y.stride[0] + sequence.start * p.y.stride[1] + head * p.y.stride[2];
    const long token_step = long(p.value_heads) * p.value_dim;
    float factors[Tokens];
    ROLLED for (int first = 0; first < (usual ? 1 : p.value_dim); first += SPAN) {
        const int left = p.value_dim - first - 4 * lane;
        // A lane past the end reads the first columns, and writes nothing.
        const int column = left > 0 ? first + 4 * lane : 0;
        const int count = usual ? 4 : clamped(left, 1, 4);
        if (run.first < run.last) {
            const StridedFloats gates = strided_floats<Type>(z, p.z, from + column, 1, 3);
            const StridedFloats gains = strided_floats(norm, p.norm, 0, 0);
            float4 values[Tokens];
            uint4 gate_bits[Tokens];
            UNROLL for (int t = 0; t < Tokens; ++t) {
                const int token = min(run.first + t, run.last - 1);
                values[t] = head_columns<Type>(o + token * token_step, column, left);
                gate_bits[t] = fetch_quad<Type>(gates, token, count);
            }
            const uint4 gain_bits = gather_bits(gains, column, count);
            issue_fetches();
            const float4 gain = from_bits(gain_bits, gains.dtype);
            UNROLL for (int t = 0; t < Tokens; ++t) {
                if (first == 0) {
                    const device float *row = o + min(run.first + t, run.last - 1) * token_step;
                    float squares = dot_onto(0.0f, values[t], values[t]);
                    for (int more = SPAN + 4 * lane; !usual && more < p.value_dim; more += SPAN) {
                        const float4 rest = head_columns<Type>(row, more, p.value_dim - more);
                        squares = dot_onto(squares, rest, rest);
                    }
                    factors[t] = rms_factor(squares, p.inverse_dim, p.eps);
                }
                const float4 gate =
                    output_gate(from_quad<Type>(gate_bits[t], gates.dtype), p.sigmoid_gate != 0);
                if (left > 0 && run.first + t < run.last)
                    store_quad<Type>(y, p.y.dtype, to + (run.first + t) * p.y.stride[1] + column, 1,
                                     values[t] * factors[t] * gain * gate, count);
            }
        }
        ROLLED for (int i = 0; left > 0 && i < zero_count(run); ++i)
            store_quad<Type>(y, p.y.dtype, to + zero_position(run, i) * p.y.stride[1] + column, 1,
                             float4(0.0f), count);
    }
}

// `stepped` and `chunked` are packed [B, T, Hv, V], each with the o of its own sequences. A run has
// `Tokens` tokens.
template <int Type, int Tokens>
KERNEL void gdn_finish(constant LayerFinishParams &p, const device float *stepped,
                       const device float *chunked, const device uchar *z, const device uchar *norm,
                       device uchar *y, const device uchar *x, const device uchar *state,
                       device uchar *state_out, const device int *offsets,
                       const device int *lengths, const device int *slots, const device int *fresh,
                       const device int *keep, Place at) {
    const int part = int(at.group.y) - p.norm_groups;
    if (part >= 0) {
        const int index = int(at.group.x >> p.spread_shift);
        const int block =
            (part << p.spread_shift) + int(at.group.x - (uint(index) << p.spread_shift));
        if (index >= p.conv.batch.sequences)
            return;
        const Sequence sequence =
            sequence_at(p.conv.batch, offsets, lengths, slots, fresh, keep, index, int(at.lane));
        const long channel = long(block) * at.threads + at.index;
        if (channel < p.conv.channels)
            advance_states<Type, 1>(p.conv, p.state_form, x, state, state_out, sequence,
                                    int(channel), 1);
        return;
    }
    const Run run = run_at(p.conv.batch, p.runs, offsets, lengths, slots, fresh, keep, at);
    const int head = int(at.group.y * (at.threads / 32) + at.simd);
    if (head >= p.value_heads)
        return;
    const long token = long(run.sequence.row) * p.conv.batch.tokens + run.sequence.start;
    const device float *o = run.sequence.length >= p.chunked_from ? chunked : stepped;
    gated_norm<Type, Tokens>(p, o + (token * p.value_heads + head) * p.value_dim, z, norm, y, run,
                             head, int(at.lane));
}

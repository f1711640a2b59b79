// The end of the layer's decode step: the norm, and the conv state. See decode.h.
#include "common/common.h"
#include "common/gates.h"
#include "conv_channel.h"
#include "decode.h"

// Advances one channel's state, of TAPS - 1 or TAPS inputs.
template <int Type>
inline void shift_channel(constant FinishDecodeParams &p, const device uchar *x,
                          const device uchar *state, device uchar *state_out, Sequence sequence,
                          int channel) {
    const int size = float_size(Type);
    const long step = long(p.past_step) * size;
    const long start = (sequence.slot * p.slot_step + long(channel) * p.channel_step) * size;
    const int spare = TAPS - p.history;
    const long token = long(sequence.row + sequence.start) * p.x_step;
    const uint newest = sequence.length > 0 ? load_bits(x + (token + channel) * size, Type) : 0u;
    uint4 past = uint4(0u);
    if (sequence.slot >= 0 && !sequence.fresh) {
        const device uchar *at = (p.in_place ? (const device uchar *)state_out : state) + start;
        UNROLL for (int i = 0; i < TAPS; ++i) {
            past[i] = load_bits(at, Type);
            at += i >= spare && i < TAPS - 1 ? step : 0;
        }
    }
    if (!writes_state(sequence, p.in_place != 0))
        return;
    const uint4 kept = sequence.kept > 0 ? uint4(past.y, past.z, past.w, newest) : past;
    if (p.state_form == BY_CHANNEL) {
        store_quad_bits<Type>(state_out + start, kept);
        return;
    }
    UNROLL for (int i = 0; i < TAPS; ++i) if (i >= spare)
        store_bits(state_out + (start + (i - spare) * step), Type, kept[i]);
}

// gdn_finish for a decode step. `o` is packed [B, T, Hv, V], and V is at most 128.
template <int Type, bool Whole>
KERNEL void finish_decode(constant FinishDecodeParams &p, const device float *o,
                          const device uchar *z, const device uchar *norm, device uchar *y,
                          const device uchar *x, const device uchar *state, device uchar *state_out,
                          const device int *offsets, const device int *lengths,
                          const device int *slots, const device int *fresh, const device int *keep,
                          Place at) {
    const Sequence sequence =
        decode_sequence<Whole>(p.batch, offsets, lengths, slots, fresh, keep, at);
    if (int(at.group.x) >= p.norm_groups) {
        const int channel = (int(at.group.x) - p.norm_groups) * int(at.threads) + int(at.index);
        if (channel < p.channels)
            shift_channel<Type>(p, x, state, state_out, sequence, channel);
        return;
    }
    const int head = int(at.group.x * (at.threads / 32) + at.simd);
    if (head >= p.value_heads)
        return;
    const bool inside = 4 * int(at.lane) < p.value_dim;
    const int column = inside ? 4 * int(at.lane) : 0;
    if (sequence.length > 0) {
        const int size = float_size(Type);
        const int token = sequence.row + sequence.start;
        const StridedFloats gates = {z, (place_of(p.z_steps, token, head) + column) * size, 0, 0,
                                     Type};
        const StridedFloats gains = {norm, column * size, 0, 0, Type};
        const float4 values =
            load4(o + (long(token) * p.value_heads + head) * p.value_dim + column);
        const uint4 bits[2] = {fetch_quad<Type>(gates, 0, 4), fetch_quad<Type>(gains, 0, 4)};
        issue_fetches();
        const float4 gate = output_gate(from_quad<Type>(bits[0], Type), p.sigmoid_gate != 0);
        const float4 gain = from_quad<Type>(bits[1], Type);
        const float squares = inside ? dot_onto(0.0f, values, values) : 0.0f;
        const float factor = rms_factor(squares, p.inverse_dim, p.eps);
        if (inside)
            store_quad<Type>(y, Type, place_of(p.y_steps, token, head) + column, 1,
                             values * factor * gain * gate, 4);
    }
    ROLLED for (int i = 0; inside && i < gap_count(sequence); ++i) store_quad<Type>(
        y, Type, place_of(p.y_steps, gap_token(sequence, i), head) + column, 1, float4(0.0f), 4);
}

// delta_steps for the decode loop: at most one token a sequence, in the tuned layout. It gives the
// same bits. Its time is mostly latency, so it asks for the state first, and runs straight through.
#include "common.h"
#include "conv_channel.h"
#include "delta_state.h"
#include "gates.h"
#include "params/delta_decode.h"

#define GRID_ROWS 32768 // sequences along the grid's y axis, before they go on along z

template <int Keys, int Columns, int Threads>
struct DecodeMemory {
    Token<Keys, Threads / TEAM * Columns> token;
    TeamSums<Threads / TEAM * Columns> sums;
};

// The convolution and SiLU of four adjacent channels, whose newest inputs are `bits`.
template <int Type>
inline float4 convolve_newest(constant DeltaDecodeParams &p, const device uchar *weight,
                              const device uchar *conv_state, Sequence sequence, int channel,
                              uint4 bits) {
    const int size = Type == FLOAT32 ? 4 : 2;
    const long end = sequence.slot * p.conv_slot_step + long(channel) * p.conv_channel_step +
                     long(p.history) * p.conv_past_step;
    const Strand past = {conv_state, end * size, long(p.conv_past_step) * size,
                         long(p.conv_channel_step) * size, Type};
    const Strand taps = {weight, long(channel) * TAPS * size, 0, 0, Type};
    const ConvChannel source = {past, past, taps, TAPS, p.state_form, sequence.fresh};
    Filter filter = start_filter<Type>(source, fetch_filter<Type>(source, 0, 4), 0);
    return silu(advance_filter(filter, from_quad<Type>(bits, Type), float4(0.0f)));
}

inline uint element_bits(const device uchar *array, int dtype, long index) {
    return load_bits(array + index * (dtype == FLOAT32 ? 4 : 2), dtype);
}

inline long place_of(constant TokenSteps &steps, int token, int head) {
    return long(token) * steps.token + long(head) * steps.head;
}

template <int Type, int Keys, int Columns, int Threads, bool AlongK, bool Fused>
KERNEL void delta_decode(constant DeltaDecodeParams &p, const device float *state,
                         device float *state_out, const device uchar *q, const device uchar *k,
                         const device uchar *v, const device uchar *g, const device uchar *beta,
                         device uchar *o, const device uchar *weight, const device uchar *conv_state,
                         const device uchar *a_log, const device uchar *dt_bias,
                         const device int *offsets, const device int *lengths,
                         const device int *slots, const device int *fresh, const device int *keep,
                         threadgroup DecodeMemory<Keys, Columns, Threads> &memory, Place at) {
    const int slice_width = Threads / TEAM * Columns;
    const int out_type = Fused ? FLOAT32 : Type;
    const int index = int(at.group.z * GRID_ROWS + at.group.y);
    const int head = int(at.group.x >> p.slice_shift);
    const int slice = int(at.group.x - (uint(head) << p.slice_shift)) * slice_width;
    if (index >= p.batch.sequences || slice >= p.value_dim)
        return;
    const int lane = int(at.lane);
    const Sequence sequence = sequence_at(p.batch, offsets, lengths, slots, fresh, keep, index, lane);
    const bool steps = (p.outputs ? sequence.length : sequence.kept) > 0;
    const bool stores = writes_state(sequence, p.in_place != 0);

    // With columns adjacent in memory, a team spreads over the threadgroup, so that each SIMD group
    // reads whole cache lines.
    const Teammate spread = {int(at.index / (Threads / TEAM)), int(at.index % (Threads / TEAM)), 0};
    const Teammate me = AlongK ? teammate(true, at) : spread;
    const int column = slice + me.team * Columns;
    const int row_step = AlongK ? 1 : p.line_step;
    const int column_step = AlongK ? p.line_step : 1;
    const long first = sequence.slot * p.slot_step + long(head) * p.head_step +
                       long(4 * me.member) * row_step + long(column) * column_step;
    const SharePlace place = {first, row_step, column_step, Keys, Columns, true};
    StateShare<Keys, Columns> share;
    clear_share(share);
    if ((steps || stores) && !sequence.fresh)
        load_share<AlongK>(share, p.in_place ? (const device float *)state_out : state, place);

    if (steps) {
        const int token = sequence.row + sequence.start;
        const int feeder = int(at.simd);
        if (feeder < GATES) {
            const int quotient = int((ulong(head) * p.head_inverse) >> 31);
            const int key_head = p.tiled ? head - quotient * p.key_heads : quotient;
            const int own = feeder == VALUES ? head : key_head;
            const int width = feeder == VALUES ? slice_width : Keys;
            const bool inside = 4 * lane < width;
            const int element = (inside ? 4 * lane : 0) + (feeder == VALUES ? slice : 0);
            const int channel =
                feeder * p.key_heads * Keys + own * (feeder == VALUES ? p.value_dim : Keys) + element;
            const long from = Fused ? long(token) * p.inputs[0].token + channel
                                    : place_of(p.inputs[feeder], token, own) + element;
            const device uchar *array = Fused || feeder == QUERIES ? q : feeder == KEYS ? k : v;
            const Strand source = {array, from * (Type == FLOAT32 ? 4 : 2), 0, 0, Type};
            const uint4 bits = quad_bits<Type>(source, 0, 4);
            const float4 values =
                Fused ? convolve_newest<Type>(p, weight, conv_state, sequence, channel, bits)
                      : from_quad<Type>(bits, Type);
            const float squares = inside ? dot_onto(0.0f, values, values) : 0.0f;
            float factor = feeder == QUERIES ? p.scale : 1.0f;
            if (p.qk_l2norm && feeder != VALUES)
                factor *= l2norm_factor(squares);
            if (inside)
                memory.token.inputs[feeder * (Keys / 4) + lane] = values * factor;
        } else if (feeder == GATES && lane == 0) {
            const uint g_bits = element_bits(g, p.g_dtype, place_of(p.g_steps, token, head));
            const uint beta_bits = element_bits(beta, p.beta_dtype, place_of(p.beta_steps, token, head));
            const uint rate_bits =
                Fused ? element_bits(a_log, p.a_log_dtype, long(head) * p.a_log_step) : 0u;
            const uint bias_bits =
                Fused ? element_bits(dt_bias, p.dt_bias_dtype, long(head) * p.dt_bias_step) : 0u;
            memory.token.gates = decay_and_beta<Fused>(
                from_bits(g_bits, p.g_dtype), from_bits(beta_bits, p.beta_dtype),
                from_bits(rate_bits, p.a_log_dtype), from_bits(bias_bits, p.dt_bias_dtype));
        }
        const long out = place_of(p.o_steps, token, head) + column;
        const bool answers = p.outputs && me.member == 0;
        threadgroup_barrier(mem_flags::mem_threadgroup);

        StepSums<Keys, Columns> sums = member_sums(share, memory.token, me);
        if (AlongK)
            add_by_shuffles(sums, me);
        else
            add_through_memory(sums, memory.sums, me, answers);
        finish_step(share, sums, memory.token, me, sequence.kept > 0, answers ? Columns : 0, o, out_type, out);
    }
    if (stores)
        store_share<AlongK>(share, state_out, place);

    if (Fused || !p.outputs || sequence.end - sequence.begin == sequence.length)
        return;
#pragma unroll(1)
    for (int t = sequence.begin + me.member; t < sequence.end - sequence.length; t += TEAM) {
        const int token = sequence.row + (t < sequence.start ? t : t + sequence.length);
#pragma unroll
        for (int c = 0; c < Columns; ++c)
            store_any(o, out_type, place_of(p.o_steps, token, head) + column + c, 0.0f);
    }
}

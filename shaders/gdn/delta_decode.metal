// delta_steps for a decode step. See decode.h. Its ANY_FLOAT form takes any V, any K up to `Keys`
// and any alignment, which is what MLX's lazy arrays need.
#include "common/common.h"
#include "common/gates.h"
#include "conv_channel.h"
#include "decode.h"
#include "delta_state.h"

#define TEAMS 16 // in a threadgroup, whose four SIMD groups are the four feeders

template <int Keys, int Columns>
struct DecodeMemory {
    Token<Keys, TEAMS * Columns> token;
    TeamSums<TEAMS * Columns> sums;
};

// Loads that a lane has started for its part of the token: four elements of q, k or v, or the
// gates.
struct Fetched {
    uint4 bits;         // for the gates, the low halves of g, beta, a_log and dt_bias
    uint4 high;         // and their high halves
    int dtype, count;   // of the elements; those past `count` lie outside the head
    ConvChannel source; // if fused
    FilterBits filter;
};

// Loads gate i by halves, so that no load depends on its dtype, and none waits for another.
inline void fetch_gate(thread Fetched &fetched, int i, const device uchar *array, int dtype,
                       long index) {
    const int halves = dtype == FLOAT32 ? 2 : 1;
    const device ushort *at = (const device ushort *)array + index * halves;
    fetched.bits[i] = at[0];
    fetched.high[i] = at[halves - 1];
}

inline float gate_value(thread Fetched &fetched, int i, int dtype) {
    return from_bits(fetched.bits[i] | (fetched.high[i] << 16), dtype);
}

template <int Type>
inline ConvChannel conv_source(constant DeltaDecodeParams &p, const device uchar *weight,
                               const device uchar *conv_state, Sequence sequence, int channel) {
    const bool usual = Type != ANY_FLOAT;
    const int past_dtype = usual ? Type : p.conv_dtype, tap_dtype = usual ? Type : p.weight_dtype;
    const int size = float_size(past_dtype), tap_size = float_size(tap_dtype);
    const long end = sequence.slot * p.conv_slot_step + long(channel) * p.conv_channel_step +
                     long(p.history) * p.conv_past_step;
    const StridedFloats past = {conv_state, end * size, long(p.conv_past_step) * size,
                                long(p.conv_channel_step) * size, past_dtype};
    const long gap = long(usual ? TAPS : p.weight_channel_step) * tap_size;
    const StridedFloats taps = {weight, channel * gap, long(p.tap_step) * tap_size, gap, tap_dtype};
    const ConvChannel source = {
        past,          past, taps, usual ? TAPS : p.width, usual ? p.state_form : int(SCATTERED),
        sequence.fresh};
    return source;
}

// Writes this lane's part of the token. All the lanes of a SIMD group call it together.
template <int Type, bool Fused, int Keys, int Width>
inline void publish(constant DeltaDecodeParams &p, thread Fetched &fetched,
                    threadgroup Token<Keys, Width> &token, int feeder, int lane) {
    if (feeder < GATES) {
        float4 values = from_quad<Type>(fetched.bits, fetched.dtype);
        if (Fused) {
            Filter filter = start_filter<Type>(fetched.source, fetched.filter, 0);
            values = silu(advance_filter(filter, values, float4(0.0f)));
        }
        UNROLL for (int i = 0; i < 4; ++i) values[i] = i < fetched.count ? values[i] : 0.0f;
        const bool inside = 4 * lane < (feeder == VALUES ? Width : Keys);
        float factor = feeder == QUERIES ? p.scale : 1.0f;
        if (p.qk_l2norm && feeder != VALUES)
            factor *= l2norm_factor(inside ? dot_onto(0.0f, values, values) : 0.0f);
        if (inside)
            token.inputs[feeder * (Keys / 4) + lane] = values * factor;
    } else if (feeder == GATES && lane == 0) {
        token.gates = decay_and_beta<Fused>(gate_value(fetched, 0, p.g_dtype),
                                            gate_value(fetched, 1, p.beta_dtype),
                                            Fused ? gate_value(fetched, 2, p.a_log_dtype) : 0.0f,
                                            Fused ? gate_value(fetched, 3, p.dt_bias_dtype) : 0.0f);
    }
}

template <int Type, int Keys, int Line, int Columns, bool AlongK, bool Fused, bool Whole>
KERNEL void
delta_decode(constant DeltaDecodeParams &p, const device float *state, device float *state_out,
             const device uchar *q, const device uchar *k, const device uchar *v,
             const device uchar *g, const device uchar *beta, device uchar *o,
             const device uchar *weight, const device uchar *conv_state, const device uchar *a_log,
             const device uchar *dt_bias, const device int *offsets, const device int *lengths,
             const device int *slots, const device int *fresh, const device int *keep,
             threadgroup DecodeMemory<Keys, Columns> &memory, Place at) {
    const bool usual = Type != ANY_FLOAT;
    const int slice_width = TEAMS * Columns;
    const int out_type = Fused ? FLOAT32 : usual ? Type : p.dtypes[VALUES];
    const int head = int(at.group.x >> p.slice_shift);
    const int slice = int(at.group.x - (uint(head) << p.slice_shift)) * slice_width;
    if (!Whole && slice >= p.value_dim)
        return;
    const int lane = int(at.lane);
    const int feeder = int(at.simd);
    const Sequence sequence =
        decode_sequence<Whole>(p.batch, offsets, lengths, slots, fresh, keep, at);
    const int token = sequence.row + sequence.start;
    const bool outputs = Whole || p.outputs;
    const bool steps = (outputs ? sequence.length : sequence.kept) > 0;
    const bool stores = writes_state(sequence, p.in_place != 0);

    // A team spreads over SIMD groups, so that adjacent lanes read runs of 64 bytes or more. Along
    // K that only pays in a small step with wide loads; otherwise shuffles are cheaper.
    const bool spreads = !AlongK || (usual && Columns == 1);
    const Teammate spread = {AlongK ? lane % 4 + feeder % 2 * 4 : int(at.index / TEAMS),
                             AlongK ? lane / 4 + feeder / 2 * 8 : int(at.index % TEAMS), 0};
    const Teammate me = spreads ? spread : teammate(true, at);
    const int column = slice + me.team * Columns;
    const int line = usual ? Line : p.line;
    const int row_step = AlongK ? 1 : line;
    const int column_step = AlongK ? line : 1;
    const int rows = usual ? Keys : p.key_dim - 4 * me.member;
    const int columns = usual ? Columns : min(Columns, p.value_dim - column);
    const long first = sequence.slot * p.slot_step + long(head) * p.head_step +
                       (4 * me.member * row_step + column * column_step);
    const device float *source = p.in_place ? (const device float *)state_out : state;
    const ulong addresses =
        reinterpret_cast<ulong>(source + first) | reinterpret_cast<ulong>(state_out + first);
    const bool vectors = p.whole_vectors && addresses % (AlongK ? 16u : 4u * Columns) == 0u;
    const SharePlace place = {first, row_step, column_step, rows, columns, usual || vectors};
    StateShare<Keys, Columns> share;
    clear_share(share);
    // The state comes from furthest away, so it is asked for first.
    if ((steps || stores) && !sequence.fresh)
        load_share<AlongK>(share, source, place);

    Fetched fetched;
    if (steps && feeder < GATES) {
        const int quotient = int((ulong(uint(head)) * p.head_inverse) >> 31);
        const int key_head = p.tiled ? head - quotient * p.key_heads : quotient;
        const int own = feeder == VALUES ? head : key_head;
        const int key_dim = usual ? Keys : p.key_dim;
        const int dim = feeder == VALUES ? p.value_dim : key_dim;
        const int wanted = feeder == VALUES ? slice + 4 * lane % slice_width : 4 * lane % Keys;
        const int element = usual ? wanted : min(wanted, dim - 1);
        const int readable = usual ? 4 : dim - element;
        const int channel = feeder * p.key_heads * key_dim + own * dim + element;
        const long from = Fused ? long(token) * p.inputs[0].token + channel
                                : place_of(p.inputs[feeder], token, own) + element;
        const device uchar *array = Fused || feeder == QUERIES ? q : feeder == KEYS ? k : v;
        fetched.dtype = usual ? Type : p.dtypes[feeder];
        fetched.count = usual ? 4 : dim - wanted;
        const int size = float_size(fetched.dtype);
        const StridedFloats inputs = {array, from * size, 0, size, fetched.dtype};
        fetched.bits = quad_bits<Type>(inputs, 0, readable);
        if (Fused) {
            fetched.source = conv_source<Type>(p, weight, conv_state, sequence, channel);
            fetched.filter = fetch_filter<Type>(fetched.source, 0, readable);
        }
    } else if (steps && feeder == GATES) {
        fetch_gate(fetched, 0, g, p.g_dtype, place_of(p.g_steps, token, head));
        fetch_gate(fetched, 1, beta, p.beta_dtype, place_of(p.beta_steps, token, head));
        if (Fused) {
            fetch_gate(fetched, 2, a_log, p.a_log_dtype, long(head) * p.a_log_step);
            fetch_gate(fetched, 3, dt_bias, p.dt_bias_dtype, long(head) * p.dt_bias_step);
        }
    }

    if (steps) {
        publish<Type, Fused>(p, fetched, memory.token, feeder, lane);
        const long out = place_of(p.o_steps, token, head) + column;
        const bool answers = outputs && me.member == 0;
        threadgroup_barrier(mem_flags::mem_threadgroup);

        StepSums<Keys, Columns> sums = member_sums(share, memory.token, me);
        if (spreads)
            add_through_memory(sums, memory.sums, me, answers);
        else
            add_by_shuffles(sums, me);
        finish_step(share, sums, memory.token, me, sequence.kept > 0, answers ? columns : 0, o,
                    out_type, out);
    }
    if (stores)
        store_share<AlongK>(share, state_out, place);

    ROLLED for (int i = me.member; !Whole && !Fused && outputs && i < gap_count(sequence);
                i += TEAM) {
        const long out = place_of(p.o_steps, gap_token(sequence, i), head) + column;
        UNROLL for (int c = 0; c < Columns; ++c) if (c < columns)
            store_any(o, out_type, out + c, 0.0f);
    }
}

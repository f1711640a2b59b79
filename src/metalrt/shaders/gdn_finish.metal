// The layer's last dispatch. Some threadgroups apply the gated RMS norm, which needs a whole head.
// The others advance the conv state, now that nothing else reads it.
#include "common.h"
#include "conv_channel.h"
#include "gates.h"
#include "token_runs.h"

#define NORM_EACH 4 // elements that a lane has in flight

// One head of one token, by a SIMD group.
inline void gated_norm(constant LayerFinishParams &p, const device float *o, Strand z, Strand norm,
                       device uchar *y, long to, int lane) {
    float factor = 0.0f;
#pragma unroll(1)
    for (int first = 0; first < p.value_dim; first += 32 * NORM_EACH) {
        float values[NORM_EACH];
        uint z_bits[NORM_EACH], norm_bits[NORM_EACH];
#pragma unroll
        for (int i = 0; i < NORM_EACH; ++i) {
            const int column = first + 32 * i + lane;
            const bool inside = column < p.value_dim;
            values[i] = inside ? o[column] : 0.0f;
            z_bits[i] = inside ? bits_at(z, column) : 0u;
            norm_bits[i] = inside ? bits_at(norm, column) : 0u;
        }
        if (first == 0) {
            float squares = 0.0f;
#pragma unroll
            for (int i = 0; i < NORM_EACH; ++i)
                squares = fma(values[i], values[i], squares);
#pragma unroll(1)
            for (int column = 32 * NORM_EACH + lane; column < p.value_dim; column += 32)
                squares = fma(o[column], o[column], squares);
            factor = rsqrt(fast::divide(simd_sum(squares), float(p.value_dim)) + p.eps);
        }
#pragma unroll
        for (int i = 0; i < NORM_EACH; ++i) {
            const int column = first + 32 * i + lane;
            const float gain =
                from_bits(norm_bits[i], norm.dtype) * silu(from_bits(z_bits[i], z.dtype));
            if (column < p.value_dim)
                store_any(y, p.y.dtype, to + column, values[i] * factor * gain);
        }
    }
}

// `stepped` and `chunked` are packed [B, T, Hv, V], each with the o of its own sequences.
KERNEL void gdn_finish(constant LayerFinishParams &p, const device float *stepped,
                       const device float *chunked, const device uchar *z, const device uchar *norm,
                       const device uchar *x, const device uchar *state, device uchar *state_out,
                       const device int *offsets, const device int *lengths,
                       const device int *slots, const device int *fresh, const device int *keep,
                       device uchar *y, Place at) {
    const Run run = run_at(p.conv.batch, p.runs, offsets, lengths, slots, fresh, keep, at);
    const Sequence sequence = run.sequence;
    if (int(at.group.y) >= p.norm_groups) {
        const int channel = (int(at.group.y) - p.norm_groups) * int(at.threads) + int(at.index);
        if (run.leads && channel < p.conv.channels)
            advance_states<ANY_FLOAT, 1>(p.conv, x, state, state_out, sequence, channel, 1);
        return;
    }
    const int head = int(at.group.y * (at.threads / 32) + at.simd);
    if (head >= p.value_heads)
        return;
    const int lane = int(at.lane);
    const device float *o = sequence.length >= p.chunked_from ? chunked : stepped;
    const long gates = sequence.row * p.z.stride[0] + head * p.z.stride[2];
    const long to = sequence.row * p.y.stride[0] + head * p.y.stride[2];
#pragma unroll(1)
    for (int t = sequence.start + run.first; t < sequence.start + run.last; ++t) {
        const long token = long(sequence.row) * p.conv.batch.tokens + t;
        gated_norm(p, o + (token * p.value_heads + head) * p.value_dim,
                   strand(z, p.z, gates + t * p.z.stride[1], 3), strand(norm, p.norm, 0, 0), y,
                   to + t * p.y.stride[1], lane);
    }
#pragma unroll(1)
    for (int i = 0; i < zero_count(run); ++i) {
        const long row = to + (sequence.start + zero_position(run, i)) * p.y.stride[1];
#pragma unroll(1)
        for (int column = lane; column < p.value_dim; column += 32)
            store_any(y, p.y.dtype, row + column, 0.0f);
    }
}

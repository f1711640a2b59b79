#include "common/common.h"
#include "common/gates.h"
#include "common/strided_floats.h"
#include "params.h"

KERNEL void gdn_gating(constant GatingParams &p, const device uchar *a, const device uchar *b,
                       const device uchar *decay, const device uchar *dt_bias, device float *g,
                       device float *beta, Place at) {
    const long index = long(at.group.x) * at.threads + at.index;
    // 64-bit division is emulated, and many times slower.
    const long row = index <= 0x7fffffff ? long(int(index) / p.heads) : index / p.heads;
    const long head = index - row * p.heads;
    if (row >= p.rows)
        return;
    const uint a_bits = bits_at(strided_floats(a, p.a, row * p.a.stride[0], 1), head);
    const uint b_bits = bits_at(strided_floats(b, p.b, row * p.b.stride[0], 1), head);
    const uint decay_bits = bits_at(strided_floats(decay, p.decay, 0, 0), head);
    const uint bias_bits = bits_at(strided_floats(dt_bias, p.dt_bias, 0, 0), head);

    const float given = from_bits(decay_bits, p.decay.dtype);
    const float x = from_bits(a_bits, p.a.dtype) + from_bits(bias_bits, p.dt_bias.dtype);
    const float value = p.decay_is_log ? log_decay_of(given, x) : scaled_softplus(given, x);
    g[row * p.g.stride[0] + head * p.g.stride[1]] = p.log_decay ? value : -value;
    beta[row * p.beta.stride[0] + head * p.beta.stride[1]] = sigmoid(from_bits(b_bits, p.b.dtype));
}

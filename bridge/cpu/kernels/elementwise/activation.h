// Activation functions, for the elementwise kernel and the gated products.
#pragma once

#include "elementwise/params.h"

// (1 + tanh(z / 2)) / 2 is sigmoid(z).
MRT_INLINE F32 gelu_tanh(F32 x) {
    return x * sigmoid(x * polynomial(x * x, 1.59576912f, 0.0713548163f));
}

MRT_INLINE F32 with_sign_of(F32 x, F32 size) {
    return F32(U32(size) | (U32(x) & 0x80000000));
}

// Near 0 the quotient would cancel, so there it takes the series.
MRT_INLINE F32 hyperbolic_tangent(F32 x) {
    const F32 e = exp(-2.f * abs(x));
    const F32 series = polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
    return select(abs(x) < 0.25f, x * series, with_sign_of(x, (1.f - e) / (1.f + e)));
}

MRT_INLINE F32 activated(int activation, F32 x) {
    switch (activation) {
    case ACTIVATION_SILU:
        return silu(x);
    case ACTIVATION_GELU_TANH:
        return gelu_tanh(x);
    case ACTIVATION_SIGMOID:
        return sigmoid(x);
    case ACTIVATION_TANH:
        return hyperbolic_tangent(x);
    case ACTIVATION_SIGNED_SQRT: {
        F32 size = max(splat(1e-6f), abs(x));
        for (int lane = 0; lane < LANES; ++lane)
            size[lane] = __builtin_sqrtf(size[lane]);
        return select(x == 0.f, x, with_sign_of(x, size));
    }
    default:
        return x;
    }
}

// Each gate becomes activation(gate) * up, or gpt-oss's clamped form.
template <int N>
MRT_INLINE void gate_vectors(int activation, float limit, F32 (&gates)[N], const F32 (&ups)[N]) {
    if (activation == ACTIVATION_SILU)
        silu(gates);
    MRT_UNROLL
    for (int i = 0; i < N; ++i) {
        F32 gate = gates[i], up = ups[i];
        if (activation == ACTIVATION_GELU_TANH)
            gate = gelu_tanh(gate);
        if (activation == ACTIVATION_CLAMPED_SILU) {
            gate = min(splat(limit), gate);
            gate *= sigmoid(1.702f * gate);
            up = max(splat(-limit), min(splat(limit), up)) + 1.f;
        }
        gates[i] = gate * up;
    }
}

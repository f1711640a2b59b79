// Activation functions, for the elementwise kernel and the gated products.
#pragma once

#include "common/gates.h"
#include "params.h"

// x * sigmoid(z), of which SiLU and both approximations of GELU are cases.
inline float times_sigmoid(float x, float z) {
    return fast::divide(x, 1.0f + fast::exp(-z));
}

// Twice the argument of GELU's tanh, since (1 + tanh(z / 2)) / 2 is sigmoid(z).
inline float gelu_logit(float x) {
    return x * fma(x * x, 0.0713548163f, 1.59576912f);
}

inline float activated(int activation, float x) {
    if (activation == ACTIVATION_SILU || activation == ACTIVATION_GELU_TANH)
        return times_sigmoid(x, activation == ACTIVATION_SILU ? x : gelu_logit(x));
    if (activation == ACTIVATION_SIGMOID)
        return sigmoid(x);
    // It is 1 in float32 well before the limit, and tanh of a large number gives NaN on some Macs.
    if (activation == ACTIVATION_TANH)
        return fabs(x) > 20.0f ? copysign(1.0f, x) : precise::tanh(x);
    if (activation == ACTIVATION_SIGNED_SQRT && x != 0.0f)
        return copysign(sqrt(fabs(x) < 1e-6f ? 1e-6f : fabs(x)), x);
    return x;
}

// activation(gate) * up, or gpt-oss's clamped form. The comparisons let a NaN through.
inline float gated(int activation, float limit, float gate, float up) {
    if (activation != ACTIVATION_CLAMPED_SILU)
        return times_sigmoid(gate, activation == ACTIVATION_SILU ? gate : gelu_logit(gate)) * up;
    gate = gate > limit ? limit : gate;
    up = fabs(up) > limit ? copysign(limit, up) : up;
    return times_sigmoid(gate, 1.702f * gate) * (up + 1.0f);
}

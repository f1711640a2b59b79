// The activations and norms of Gated DeltaNet.
#pragma once

#include "common.h"

// MSL has no log1p. For e in 0..1, log(1 + e) = 2 atanh(s) with s = e / (2 + e) <= 1/3, whose
// series has converged after seven terms.
inline float softplus(float x) {
    const float e = exp(-fabs(x));
    const float s = fast::divide(e, 2.0f + e);
    float series = 2.0f / 13.0f;
    UNROLL for (int power = 11; power > 0; power -= 2) series =
        fma(series, s * s, 2.0f / float(power));
    return fma(series, s, max(x, 0.0f));
}

// rate * softplus(x). Neither factor is ever truly 0, so an infinite one decides.
inline float scaled_softplus(float rate, float x) {
    const float step = softplus(x);
    return isinf(rate + step) ? copysign(INFINITY, rate) : rate * step;
}

// -exp(a_log) * softplus(x). Below -17 softplus is exp, so part of the exponent may move across,
// where one factor would overflow and the other vanish.
inline float log_decay_of(float a_log, float x) {
    const float moved = max(min(a_log, -17.0f - x), 0.0f);
    return scaled_softplus(-exp(a_log - moved), x + moved);
}

inline float sigmoid(float x) {
    const float e = exp(-fabs(x));
    return (x < 0.0f ? e : 1.0f) / (1.0f + e);
}

// A long convolution would be bound by the precise exp and division, rather than by memory.
inline float silu(float x) {
    return fast::divide(x, 1.0f + fast::exp(-x));
}

inline float4 silu(float4 x) {
    return float4(silu(x.x), silu(x.y), silu(x.z), silu(x.w));
}

// The layer's output gate: SiLU(z), or its sigmoid alone.
inline float4 output_gate(float4 z, bool sigmoid_alone) {
    UNROLL for (int i = 0; i < 4; ++i) {
        z[i] = fast::divide(sigmoid_alone ? 1.0f : z[i], 1.0f + fast::exp(-z[i]));
    }
    return z;
}

// exp(g) and beta, from g and beta themselves, or if `Logits` from the layer's a and b.
template <bool Logits>
inline float2 decay_and_beta(float g, float beta, float a_log, float dt_bias) {
    if (!Logits)
        return float2(exp(g), beta);
    return float2(exp(log_decay_of(a_log, g + dt_bias)), sigmoid(beta));
}

inline float dot_onto(float sum, float4 a, float4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// What each norm multiplies a vector by, given this lane's part of its squares.
inline float l2norm_factor(float squares) {
    return rsqrt(simd_sum(squares) + 1e-6f);
}

inline float rms_factor(float squares, float inverse_count, float eps) {
    return rsqrt(fma(simd_sum(squares), inverse_count, eps));
}

#pragma once

#include "common/operand.h"

// The last is only for the gated products, where it also clamps the other factor.
enum Activation {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_SIGMOID,
    ACTIVATION_TANH,
    ACTIVATION_SIGNED_SQRT,
    ACTIVATION_CLAMPED_SILU
};

// y = residual + scale * (the sum over `terms` of activation(input_scale * x) * times). Without a
// residual, `offset` stands for it.
struct ElementwiseParams {
    Operand x, times, residual, y; // each with `shape`, and a stride of 0 where it is broadcast
    int64_t x_step, times_step;    // elements from one term to the next
    int32_t shape[4];
    int32_t terms;
    int32_t sums_rows; // the terms lie along the arrays' last axis, so SIMD lanes share them
    int32_t activation;
    float input_scale, scale, offset;
};

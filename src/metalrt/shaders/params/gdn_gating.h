#pragma once

#include "operand.h"

struct GatingParams {
    Operand a, b;           // [rows, heads]
    Operand decay, dt_bias; // [heads]
    Operand g, beta;        // [rows, heads], float32
    int64_t rows;
    int32_t heads;
    int32_t decay_is_log; // `decay` is a_log; otherwise it is -exp(a_log)
    int32_t log_decay;    // g <= 0; otherwise its sign is flipped
};

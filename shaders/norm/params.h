#pragma once

#include "common/operand.h"

struct NormParams {
    Operand x, y;     // [rows, width], of one float type, with dense rows
    Operand weight;   // [gains, width], which the rows take in turn
    Operand residual; // [rows, width]
    int64_t rows;
    int32_t width, gains;
    float eps, scale;
};

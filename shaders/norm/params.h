#pragma once

#include "common/operand.h"

struct NormParams {
    Operand x, y;   // [rows, width], of one float type, with dense rows
    Operand weight; // [width], any float type
    int64_t rows;
    int32_t width;
    float eps;
};

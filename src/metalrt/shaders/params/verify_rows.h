#pragma once

#include "operand.h"

enum VerifyRowsLimits { MAX_DRAFTS = 4096 }; // of all lanes together

struct VerifyRowsParams {
    Operand confidence; // [lanes, drafts]
    Operand cost;       // [lanes * (drafts + 1) + 1]
    Operand intercept;  // [drafts], or absent
    Operand maximum;    // [lanes], or absent
    Operand rows;       // [lanes]
    int32_t lanes, drafts;
    float slope;
    int32_t every_row, lookahead;
};

#pragma once

#include "operand.h"
#include "round.h"

// A row of logits is summarised in segments, so that a draw reads only one of them again.
enum AcceptSizes { SEGMENT = 1024 };

struct AcceptParams {
    Operand logits;                    // [lanes, drafts + 1, vocabulary], rows dense
    Operand drafted;                   // [lanes, drafts]
    Operand candidates, probabilities; // [lanes, drafts, width]
    Operand temperature;               // [lanes], or absent
    Operand uniforms;                  // [lanes, drafts + 1], or absent
    Operand rows;                      // [lanes], or absent
    Operand keep, tokens, anchors;     // [lanes], [lanes, drafts + 1], [lanes]
    int32_t lanes, drafts, width, vocabulary;
    int32_t segments;             // in a row
    int32_t first_row, wave_rows; // the rows that this dispatch covers; GPU only
    int32_t scan_stride;          // SIMD groups that share a row; GPU only
};

#pragma once

#include "operand.h"
#include "round.h"

enum SelectorLimits { MAX_RANK = 4096 };

struct SelectorParams {
    Operand logits;                    // [lanes, drafts, vocabulary], rows dense; no anchor's row
    Operand hidden;                    // [lanes, drafts, rank]; no anchor's row
    Operand predecessor, successor;    // [vocabulary, rank]
    Operand anchors;                   // [lanes]
    Operand temperature;               // [lanes], or absent
    Operand uniforms;                  // [lanes, drafts], or absent
    Operand tokens, confidence;        // [lanes, drafts]
    Operand candidates, probabilities; // [lanes, drafts, width]
    int32_t lanes, drafts, width, vocabulary, rank;
    int32_t parts; // partial lists of candidates for each row; GPU only
};

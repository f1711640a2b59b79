#pragma once

#include "gated_delta_rule.h"

// Each chunk has a numbered record in the scratch arrays; delta_chunks.h says which.
struct DeltaChunkParams {
    DeltaRuleParams rule;
    // q and k as matrix operands, [B, T, Hk, >= K]: aligned rows of whole 16-byte units, and a
    // chunk of them spans under 2^31 elements.
    Operand queries, keys;
    int32_t converts; // they are copies that delta_prepare makes; otherwise q and k themselves
    int32_t spare;    // without offsets, the records of a row; else those set aside for a sequence
    int32_t spacing;  // with offsets: set them aside once per this many tokens; 0 for per sequence
};

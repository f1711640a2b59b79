#pragma once

#include "gated_delta_rule.h"

// Each chunk has a numbered record in the scratch arrays; delta_chunks.h says which.
struct DeltaChunkParams {
    DeltaRuleParams rule;
    int32_t spare;   // without offsets, the records of a row; else those set aside for a sequence
    int32_t spacing; // with offsets: set them aside once per this many tokens; 0 for per sequence
    int32_t paired;  // v and o can be accessed two adjacent elements at a time
};

#pragma once

#include "causal_conv1d.h"
#include "gated_delta_rule.h"

struct DeltaStepParams {
    int32_t group_size;  // Hv / Hk
    int32_t slice_shift; // the grid's x axis has 1 << slice_shift slices of V for each sequence
    int32_t loads_vectors, stores_vectors; // the state's layout allows the kernel's wide accesses
    int32_t state_form;                    // of the conv state
    DeltaRuleParams rule;
    // Only when fused into the layer. Then q, k and v are unset and come from the convolution, and
    // g and beta hold a and b.
    ConvParams conv;
    Operand a_log, dt_bias;
};

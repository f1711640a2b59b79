#pragma once

#include "causal_conv1d.h"

// How the grid's x axis cuts sequences into runs of tokens; see token_runs.h.
struct TokenRuns {
    int32_t shift;        // a run has 1 << shift tokens
    int32_t per_sequence; // or 0, if packed sequences take runs as they need them
};

// Which wide accesses a conv state of the tuned dtype allows.
enum StateForm {
    SCATTERED,
    BY_CHANNEL, // contiguous [C, 4], and aligned
    BY_INPUT,   // a unit stride along C, and aligned
};

struct ConvRunParams {
    TokenRuns runs;
    // Inside the layer, only the outputs of sequences of at least this length are wanted, and no
    // zeros or states. Otherwise 0.
    int32_t only_from;
    int32_t state_form, state_out_form;
    ConvParams conv;
};

struct LayerFinishParams {
    // Threadgroups from `norm_groups` on along the grid's y axis advance the conv state. There each
    // sequence has 1 << spread_shift places along x.
    int32_t norm_groups, spread_shift;
    TokenRuns runs;
    int32_t value_heads, value_dim;
    int32_t chunked_from;
    int32_t state_form; // of the output state
    float eps, inverse_dim;
    ConvParams conv;
    Operand z, y, norm;
};

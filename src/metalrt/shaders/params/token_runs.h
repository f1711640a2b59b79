#pragma once

#include "causal_conv1d.h"

// How the grid's x axis cuts sequences into runs of tokens; see token_runs.h.
struct TokenRuns {
    int32_t shift;        // a run has 1 << shift tokens
    int32_t per_sequence; // or 0, if packed sequences take runs as they need them
};

struct ConvRunParams {
    ConvParams conv;
    TokenRuns runs;
    // Inside the layer, only the outputs of sequences of at least this length are wanted, and no
    // zeros or states. Otherwise 0.
    int32_t only_from;
};

struct LayerFinishParams {
    ConvParams conv;
    TokenRuns runs;
    int32_t value_heads, value_dim;
    int32_t norm_groups; // along the grid's y axis; the rest advance the conv state
    int32_t chunked_from;
    float eps;
    Operand z, y, norm;
};

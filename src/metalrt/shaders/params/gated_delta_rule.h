#pragma once

#include "batch.h"
#include "operand.h"

enum DeltaMethod { METHOD_AUTO, METHOD_RECURRENT, METHOD_CHUNKED };

// Pointers: q, k, v, g, beta, state, state_out, offsets, lengths, slots, fresh, keep, o.
struct DeltaRuleParams {
    BatchParams batch;
    int32_t key_heads, value_heads;
    int32_t key_dim, value_dim; // K is in 1..256
    float scale;
    int32_t qk_l2norm;
    int32_t tiled;    // value head h reads key head h % Hk; otherwise h / (Hv / Hk)
    int32_t in_place; // state_out is state
    int32_t outputs;  // otherwise o is absent
    int32_t method;
    int32_t chunked_from; // sequences of at least this many tokens take the chunked form; >= 1
    // Any float types, and a unit stride along the last axis. o has v's dtype.
    Operand q, k;             // [B, T, Hk, K]
    Operand v, o;             // [B, T, Hv, V]
    Operand g, beta;          // [B, T, Hv], any float types and strides
    Operand state, state_out; // [pool, Hv, K, V], float32, each with a unit stride along K or V
};

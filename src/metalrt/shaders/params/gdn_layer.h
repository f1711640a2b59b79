#pragma once

#include "batch.h"
#include "operand.h"

// Pointers: qkv, z, a, b, conv, a_log, dt_bias, norm, conv_state, conv_state_out, state, state_out,
// offsets, lengths, slots, fresh, keep, y.
struct LayerParams {
    BatchParams batch;
    int32_t key_heads, value_heads;
    int32_t key_dim, value_dim; // K is in 1..256
    int32_t channels;           // 2 * Hk * K + Hv * V
    int32_t width;              // W >= 1
    int32_t history;            // S >= W - 1
    float scale;                // 1 / sqrt(K)
    float eps;
    int32_t tiled;         // value head h reads key head h % Hk; otherwise h / (Hv / Hk)
    int32_t in_place;      // state_out is state
    int32_t conv_in_place; // conv_state_out is conv_state
    int32_t outputs;       // otherwise y is absent
    int32_t chunked_from;  // sequences of at least this many tokens take the chunked form; > 16
    // Any float types, and a unit stride along the last axis. y has z's dtype.
    Operand qkv;  // [B, T, C]
    Operand z, y; // [B, T, Hv, V]
    // Any float types and strides.
    Operand a, b;           // [B, T, Hv]
    Operand conv;           // [C, W]
    Operand a_log, dt_bias; // [Hv]
    Operand norm;           // [V]
    // [pool, C, S], both of qkv's dtype or both float32, with any strides.
    Operand conv_state, conv_state_out;
    Operand state, state_out; // [pool, Hv, K, V], float32, each with a unit stride along K or V
};

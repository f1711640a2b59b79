#pragma once

#include "batch.h"

// Where a head of a token lies, in elements. Sequences are packed or T is 1, so one index counts
// the tokens.
struct TokenSteps {
    int32_t token, head;
};

// Much smaller than DeltaStepParams, whose fields would take a decode step longer to read and
// multiply out than its arithmetic does.
struct DeltaDecodeParams {
    int64_t slot_step; // of both states, in elements
    int32_t head_step;
    int32_t slice_shift; // the grid's x axis has 1 << slice_shift slices of V for each head
    int32_t in_place;
    BatchParams batch;
    // With d = (head * head_inverse) >> 31, the key head is d, or if `tiled`, head - d * key_heads.
    uint32_t head_inverse;
    int32_t tiled, key_heads, value_dim;
    int32_t qk_l2norm, outputs;
    float scale;
    int32_t g_dtype, beta_dtype;
    TokenSteps inputs[3]; // q, k and v
    TokenSteps g_steps, beta_steps, o_steps;
    // Only when fused into the layer. Then q, k and v are all qkv, and g and beta hold a and b.
    int32_t state_form;
    int64_t conv_slot_step;
    int32_t conv_channel_step, conv_past_step, history;
    int32_t a_log_step, a_log_dtype, dt_bias_step, dt_bias_dtype;
    // Only for ANY_FLOAT.
    int32_t key_dim;
    int32_t line;          // the states' stride along whichever of K and V is not dense
    int32_t dtypes[3];     // of q, k and v; o has v's
    int32_t whole_vectors; // K, V and `line` allow wide accesses; the kernel checks the addresses
    int32_t width, weight_channel_step, tap_step, weight_dtype, conv_dtype;
};

struct ConvDecodeParams {
    int64_t slot_step; // of both states, in elements
    int32_t channel_step, past_step;
    int32_t history, state_form, in_place;
    int32_t channels;
    int32_t x_step, y_step; // from token to token
    int32_t silu, outputs;
    int32_t has_bias, bias_step, bias_dtype;
    BatchParams batch;
};

struct FinishDecodeParams {
    int32_t norm_groups; // along the grid's x axis; the rest advance the conv state
    int32_t value_heads, value_dim;
    float eps, inverse_dim;
    TokenSteps z_steps, y_steps;
    ConvDecodeParams conv;
};

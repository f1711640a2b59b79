#pragma once

#include "common/batch.h"
#include "common/operand.h"

struct GatingParams {
    Operand a, b;           // [rows, heads]
    Operand decay, dt_bias; // [heads]
    Operand g, beta;        // [rows, heads], float32
    int64_t rows;
    int32_t heads;
    int32_t decay_is_log; // `decay` is a_log; otherwise it is -exp(a_log)
    int32_t log_decay;    // g <= 0; otherwise its sign is flipped
};

struct ConvParams {
    BatchParams batch;
    int32_t channels;
    int32_t width;   // W >= 1
    int32_t history; // S >= W - 1, the inputs that a state holds; 0 without a state
    int32_t silu;
    int32_t in_place; // state_out is state
    int32_t outputs;  // otherwise y is absent
    // [B, T, C], each with a unit stride along T or C. y has x's dtype, except inside the layer.
    Operand x, y;
    Operand weight; // [C, W], any float type
    Operand bias;   // [C], any float type; may be absent
    // [pool, C, S], both of x's dtype or both float32, with any strides. Both present, or neither.
    Operand state, state_out;
};

struct DeltaRuleParams {
    BatchParams batch;
    int32_t key_heads, value_heads;
    int32_t key_dim, value_dim; // K is in 1..256
    float scale;
    int32_t qk_l2norm;
    int32_t tiled;        // value head h reads key head h % Hk; otherwise h / (Hv / Hk)
    int32_t in_place;     // state_out is state
    int32_t outputs;      // otherwise o is absent
    int32_t chunked_from; // sequences of at least this many tokens take the chunked form; >= 1
    // Any float types, and a unit stride along the last axis. o has v's dtype.
    Operand q, k;             // [B, T, Hk, K]
    Operand v, o;             // [B, T, Hv, V]
    Operand g, beta;          // [B, T, Hv], any float types and strides
    Operand state, state_out; // [pool, Hv, K, V], float32, each with a unit stride along K or V
};

struct LayerParams {
    BatchParams batch;
    int32_t key_heads, value_heads;
    int32_t key_dim, value_dim; // K is in 1..256
    int32_t channels;           // 2 * Hk * K + Hv * V
    int32_t width;              // W >= 1
    int32_t history;            // S >= W - 1
    float scale;                // 1 / sqrt(K)
    float eps;
    int32_t sigmoid_gate;  // the output's gate is sigmoid(z); otherwise SiLU(z)
    int32_t tiled;         // value head h reads key head h % Hk; otherwise h / (Hv / Hk)
    int32_t in_place;      // state_out is state
    int32_t conv_in_place; // conv_state_out is conv_state
    int32_t outputs;       // otherwise y is absent
    int32_t chunked_from;  // sequences of at least this many tokens take the chunked form; >= 1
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

// How the grid's x axis cuts sequences into runs of tokens; see token_runs.h.
struct TokenRuns {
    int32_t shift;        // a run has 1 << shift tokens
    int32_t per_sequence; // or 0, if packed sequences take runs as they need them
};

// Which wide accesses a conv state of the kernel's dtype allows.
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
    int32_t sigmoid_gate;
    float eps, inverse_dim;
    ConvParams conv;
    Operand z, y, norm;
};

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

struct FinishDecodeParams {
    int32_t norm_groups; // along the grid's x axis; the rest advance the conv state
    int32_t value_heads, value_dim;
    int32_t sigmoid_gate;
    float eps, inverse_dim;
    TokenSteps z_steps, y_steps;
    int64_t slot_step; // of both conv states, in elements
    int32_t channel_step, past_step;
    int32_t history, state_form, in_place;
    int32_t channels;
    int32_t x_step; // from token to token
    BatchParams batch;
};

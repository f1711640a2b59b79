#pragma once

#include "common/batch.h"
#include "common/operand.h"

enum AttentionLimits {
    MAX_HEAD_DIM = 256,
    MAX_HEADS = 8192,
    MAX_START = 1073741823, // so that no position overflows
    STEP_TOKENS = 16,       // the longest decode step, or window of drafts
    VECTOR_ROWS = 4,        // the queries of a threadgroup of attention_vector, and its SIMD groups
    STAGE_KEYS = 32,        // the keys that attention_tiles takes at a time
};

// The last axis has unit stride in all but the caches and the page table.
struct AttentionParams {
    Operand q, gate, y;             // [B, T, heads, dim]
    Operand k, v;                   // [B, T, kv_heads, dim]
    Operand key_cache, value_cache; // [pool, page_size, kv_heads, dim]; with no table, page = slot
    Operand start_pos;              // [sequences]
    Operand page_table;             // [slots, capacity / page_size]
    Operand frequencies;            // [turned]
    Operand q_norm, k_norm;         // [dim]
    BatchParams batch;
    int32_t heads, kv_heads, group, dim; // heads = kv_heads * group
    int32_t pitch;                       // of a head in working memory; a multiple of 64
    int32_t pool, page_size, capacity;
    int32_t page_shift; // -1 unless page_size is a power of 2
    int32_t causal, window;
    int32_t turned, interleaved; // how many pairs RoPE turns, and whether a pair is adjacent
    float scale, rope_scale, eps;

    // For a GPU, which attends in passes over `span` tokens, with `row_groups` by `splits`
    // threadgroups for each KV head (splits.h). Each leaves a partial result:
    //   sums [B, kv_heads, span * group, splits, pitch], the values weighted by 2^(score - top);
    //   stats, with a last axis of 2: top, and the total of the weights.
    int32_t first_token, span, row_groups, splits, split_shift;
    // Whether sequences of up to STEP_TOKENS take the decode kernels. On a GPU the splits then
    // cover only the keys of earlier calls. attention_finish adds and stores the rest, with the
    // queries that the first split leaves in [B, kv_heads, span * group, MAX_HEAD_DIM].
    int32_t stepping;
    // The strides of both caches in units of 16 bytes, where they have such.
    int32_t page_units, row_units, head_units;
    int32_t apart;                            // `turned`, or 0 if interleaved
    int32_t whole_quads;                      // 4 divides both `apart` and `dim`
    uint32_t group_inverse, kv_heads_inverse; // for `divided`
    float inverse_dim;
};

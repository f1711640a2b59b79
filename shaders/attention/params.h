#pragma once

#include "common/batch.h"
#include "common/operand.h"

enum AttentionLimits {
    MAX_HEAD_DIM = 512,
    MAX_HEADS = 8192,
    MAX_START = 1073741823, // so that no position overflows
    STEP_TOKENS = 16,       // the longest decode step, or window of drafts, on the CPU
    SLICE = 256,            // the elements of a head that a SIMD group holds, eight to a lane
    VECTOR_SIMDS = 4,       // of attention_vector, and the slices of queries that it takes
    FINISH_AHEAD = 8,       // the partial results that a thread of attention_finish loads at a time
};

// A short kernel's time is mostly its count of instructions, and most of those serve other dtypes,
// layouts and options than a model's. So kernels have a template argument `Dim`, which is either
// one of these, for any call, or else the length of a head in the usual call: `_is_usual` in
// ops/_attention/gpu.py defines that.
enum AnyHead { ONE_SLICE = 1, TWO_SLICES = 2 };

// The last axis has unit stride in all but the caches, the page table and the blocks.
struct AttentionParams {
    Operand q, gate, y;             // [B, T, heads, dim]
    Operand k, v;                   // [B, T, kv_heads, dim]; absent if the caches are only read
    Operand key_cache, value_cache; // [pool, page_size, kv_heads, dim]; with no table, page = slot
    Operand start_pos;              // [sequences]
    Operand page_table;             // [slots, capacity / page_size]
    Operand frequencies;            // [turned]
    Operand q_norm, k_norm;         // [dim]
    Operand sinks;                  // [heads]
    Operand blocks;                 // [B, T, listed]
    BatchParams batch;
    int32_t heads, kv_heads, group, dim; // heads = kv_heads * group
    int32_t pitch;                       // of a head in working memory; a multiple of 64
    int32_t pool, page_size, capacity;
    int32_t page_shift; // -1 if there are pages, and their size is no power of 2
    int32_t causal, window;
    int32_t listed, block_size;  // for block_keys, key_cache has a cell for each block
    int32_t turned, interleaved; // how many pairs RoPE turns, and whether a pair is adjacent
    int32_t v_norm, first_key;
    float scale, rope_scale, eps;
    // On the CPU, whether sequences of up to STEP_TOKENS take the decode kernels. On a GPU, whether
    // the call is one token, whose key attention_vector stores and adds as one more partial result.
    int32_t stepping;

    // For a GPU. A threadgroup takes `span` tokens, `members` query heads of each, and one of up to
    // `splits` shares of their keys (splits.h). It leaves a partial result for each of these rows:
    //   sums [B, T, heads, splits + stepping, pitch], the values weighted by 2^(score - top);
    //   stats, with a last axis of 2: top, and the total of the weights.
    Operand queries; // like q and packed, as attention_tiles takes them from attention_prepare
    int32_t span, spans, members, splits, split_shift;
    int32_t spans_per_row; // of each sequence, or 0 if a packed batch needs fewer by spans.h
    int32_t last_split;    // the last threadgroup along z, which a step may keep for its own key
    int32_t share;         // the query heads of a SIMD group of attention_prepare
    int32_t parts;         // the threadgroups that share a KV head's query heads
    int32_t direct;        // attention_tiles has one split, and writes y itself
    int32_t way_shift;     // 2^way_shift lanes of attention_finish share a row's partial results
    // The strides of both caches in units of 16 bytes, where they have such.
    int32_t page_units, row_units, head_units;
    int32_t apart;                           // `turned`, or 0 if interleaved
    int32_t whole_quads;                     // 4 divides both `apart` and `dim`
    uint32_t members_inverse, parts_inverse; // for `divided`
    float inverse_dim;
};

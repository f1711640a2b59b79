#pragma once

#include "common/batch.h"
#include "common/operand.h"

struct IndexerRowsParams {
    Operand start_pos; // [sequences]
    BatchParams batch;
};

struct IndexerParams {
    Operand q;          // [batch, queries, heads, dim]; the last axis has unit stride
    Operand keys;       // [pool, page_size, dim], likewise; without a table, page = slot
    Operand weights;    // [batch, queries, heads]
    Operand start_pos;  // [batch], or with `sources` [batch, queries], as rows.h explains
    Operand sources;    // [batch, queries], the slots; by default the index along `batch`
    Operand page_table; // [slots, pages]
    Operand result;     // [batch, queries, length] scores; on the CPU, indices if `selecting`
    int32_t batch, queries, heads, dim, length;
    int32_t pool, page_size;
    int32_t ratio;
    // Scores are then for top-k alone: NaN where a key is dropped or its page is missing, and
    // unwritten past the visible length.
    int32_t selecting;
    int32_t k, offset;

    // For a GPU.
    int32_t first_query;   // the query that q's first is
    int32_t group_queries; // how many a threadgroup scores
    int32_t key_groups;    // how many threadgroups share the keys
};

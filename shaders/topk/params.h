#pragma once

#include "common/operand.h"

struct TopkParams {
    Operand scores;          // [outer, rows, length]; the last axis has unit stride
    Operand lengths;         // [outer, rows]: how much of each row counts, as `ratio` says
    Operand values, indices; // [outer, rows, parts, k]; values may be absent
    int32_t outer, rows, length, k;
    int32_t ratio;     // 0: `lengths` holds lengths; otherwise start positions (visible.h)
    int32_t first_row; // the query that row 0 is, with start positions
    int32_t offset;    // added to each index in the result

    // On a GPU a long row is cut into parts. One dispatch lists the best of each part, and a second
    // takes those lists, end to end, as its scores.
    int32_t part_length;
    int32_t stage; // one of TopkStage
};

enum TopkStage { TOPK_WHOLE, TOPK_PARTS, TOPK_LISTS };

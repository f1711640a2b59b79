// How threadgroups share a pass's queries and keys. A row is one query head of one token, and the
// rows of a KV head are numbered with the heads of a token adjacent. The splits take turns at the
// keys, 2^split_shift at a time, so a short cache leaves the later ones with nothing to do.
#pragma once

#include "head.h"

// The top score before any key. It is finite, so that a hidden key's -inf always weighs 0.
#define NO_SCORE (-3.0e38f)
#define LOG2_E 1.44269504f

// x / n, given the inverse ceil(2^31 / n), if x * n < 2^31.
inline int divided(int x, uint inverse) {
    return int(mulhi(2u * uint(x), inverse));
}

// A chunk's part of this pass.
struct Splits {
    int first, last; // its tokens, counted within the chunk; `last` is one past them
    int end;         // of the keys that the splits cover
    int count;       // of the splits that leave a partial result; at least 1
};

inline Splits splits_of(constant AttentionParams &p, Chunk chunk) {
    Splits splits;
    splits.first = max(p.first_token - chunk.tokens.start, 0);
    splits.last = min(p.first_token + p.span - chunk.tokens.start, chunk.tokens.length);
    splits.end = min(chunk.start + (p.stepping ? 0 : chunk.tokens.length), p.capacity);
    const int keys = splits.end - max(chunk.start - p.window + 1, 0);
    splits.count = min(((max(keys, 1) - 1) >> p.split_shift) + 1, p.splits);
    return splits;
}

// A chunk's row among all those of the pass. The planner keeps its partial results within 31 bits.
inline int row_at(constant AttentionParams &p, Chunk chunk, int kv_head, int i, int member) {
    const int token = chunk.tokens.start + i - p.first_token;
    return ((chunk.tokens.row * p.kv_heads + kv_head) * p.span + token) * p.group + member;
}

// A threadgroup's rows and keys, in a grid of [sequences, row groups * kv_heads, splits].
struct Work {
    Chunk chunk;
    int kv_head;
    int first_token, first_row; // the pass's first in the chunk, and its own first from there
    int rows;                   // at most 0, if it has nothing to do
    Keys keys;                  // from its first turn to the last key that any of its rows sees
    int origin;                 // its first row, as row_at counts
};

// The token of the threadgroup's row. A row that it lacks stands for its last.
inline int token_of(constant AttentionParams &p, Work work, int row) {
    return work.first_token + divided(work.first_row + min(row, work.rows - 1), p.group_inverse);
}

inline Work work_at(constant AttentionParams &p, Chunk chunk, int most_rows, Place at) {
    const Splits splits = splits_of(p, chunk);
    const int row_group = divided(int(at.group.y), p.kv_heads_inverse), split = int(at.group.z);
    Work work = {chunk, int(at.group.y) - row_group * p.kv_heads, splits.first};
    // Later rows see more keys, so they go first.
    work.first_row = (p.row_groups - 1 - row_group) * most_rows;
    const int tokens = split < splits.count ? max(splits.last - splits.first, 0) : 0;
    work.rows = min(tokens * p.group - work.first_row, most_rows);
    if (work.rows > 0) {
        work.keys.begin = visible_keys(p, chunk, token_of(p, work, 0)).begin;
        work.keys.begin += split << p.split_shift;
        work.keys.end = min(visible_keys(p, chunk, token_of(p, work, most_rows)).end, splits.end);
        work.origin = row_at(p, chunk, work.kv_head, splits.first, work.first_row);
    }
    return work;
}

// The index in `stats` of the threadgroup's result for a row.
inline int partial_at(constant AttentionParams &p, Work work, int row, Place at) {
    return (work.origin + row) * p.splits + int(at.group.z);
}

inline Head load_query(constant AttentionParams &p, const device uchar *q, Work work, int row,
                       Place at) {
    const int i = token_of(p, work, row), number = work.first_row + min(row, work.rows - 1);
    const int head = (work.kv_head + work.first_token - i) * p.group + number;
    const long first = head_at(p.q, work.chunk.tokens.row, work.chunk.tokens.start + i, head);
    return load_head(p, q, p.q, first, p.apart, at);
}

// A row's query, scaled so that its scores are powers of 2, and rounded to `dtype`.
inline Head query_of(constant AttentionParams &p, Head x, Head gains, Rotation by, int dtype,
                     Work work, int row, device float *queries, Place at) {
    x = rounded(roped(p, x, p.q_norm, gains, by, p.scale * LOG2_E, at), dtype);
    if (p.stepping && at.group.z == 0u && row < work.rows)
        store_quads(queries + long(work.origin + row) * MAX_HEAD_DIM,
                    elements_of(4 * int(at.lane), 0), MAX_HEAD_DIM, x);
    return x;
}

// Where a cell's head starts in both caches, in units of 16 bytes.
inline int unit_at(constant AttentionParams &p, Cell cell, int kv_head) {
    return cell.page * p.page_units + cell.row * p.row_units + kv_head * p.head_units;
}

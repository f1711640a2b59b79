// How threadgroups share a pass's queries and keys. A row is one query head of one token, and the
// rows of a KV head are numbered with the heads of a token adjacent.
#pragma once

#include "head.h"

// The top score before any key. It is finite, so that a hidden key's -inf always weighs 0.
#define NO_SCORE (-3.0e38f)

// A chunk's part of this pass.
struct Splits {
    int first, last; // its tokens, counted within the chunk; `last` is one past them
    Keys keys;       // that the splits cover
    int size, count; // the keys of a split, and the splits that have any
};

inline Splits splits_of(constant AttentionParams &p, Chunk chunk) {
    Splits splits;
    splits.first = clamped(p.first_token - chunk.tokens.start, 0, chunk.tokens.length);
    splits.last = clamped(p.first_token + p.span - chunk.tokens.start, 0, chunk.tokens.length);
    splits.keys.begin = visible_keys(p, chunk, splits.first).begin;
    splits.keys.end =
        p.stepping ? min(chunk.start, p.capacity) : visible_keys(p, chunk, splits.last - 1).end;
    const int keys = splits.first < splits.last ? splits.keys.end - splits.keys.begin : 0;
    const uint before = uint(max(keys, 1) - 1);
    splits.size = (int(before / uint(p.splits * p.split_step)) + 1) * p.split_step;
    splits.count = keys > 0 ? int(before / uint(splits.size)) + 1 : 0;
    return splits;
}

// The index in `stats` of the first split of a chunk's row. The planner keeps it within 31 bits.
inline int partial_at(constant AttentionParams &p, Chunk chunk, int kv_head, int i, int member) {
    const int token = chunk.tokens.start + i - p.first_token;
    return (((chunk.tokens.row * p.kv_heads + kv_head) * p.span + token) * p.group + member) *
           p.splits;
}

// A threadgroup's rows and keys, in a grid of [sequences, row groups * kv_heads, splits].
struct Work {
    Chunk chunk;
    int kv_head;
    int first_token, first_member; // its first row: the token in the chunk, and the head in a group
    int rows;                      // none, if the threadgroup has nothing to do
    Keys keys;                     // of its split, that any of its rows sees
    int partial;                   // that of its first row; the others follow `splits` apart
};

inline Work work_at(constant AttentionParams &p, Chunk chunk, int most_rows, Place at) {
    const Splits splits = splits_of(p, chunk);
    const int row_group = int(at.group.y / uint(p.kv_heads)), split = int(at.group.z);
    const int row = row_group * most_rows, skipped = int(uint(row) / uint(p.group));
    Work work;
    work.chunk = chunk;
    work.kv_head = int(at.group.y) - row_group * p.kv_heads;
    work.first_token = splits.first + skipped;
    work.first_member = row - skipped * p.group;
    work.rows = clamped((splits.last - splits.first) * p.group - row, 0, most_rows);
    work.keys = splits.keys;
    work.partial = 0;
    if (split >= splits.count || work.rows == 0) {
        work.rows = 0;
        return work;
    }
    const int last_token = splits.first + int(uint(row + work.rows - 1) / uint(p.group));
    const int begin = splits.keys.begin + split * splits.size;
    work.keys.begin = max(begin, visible_keys(p, chunk, work.first_token).begin);
    work.keys.end = min(begin + min(splits.size, splits.keys.end - begin),
                        visible_keys(p, chunk, last_token).end);
    work.partial = partial_at(p, chunk, work.kv_head, work.first_token, work.first_member) + split;
    return work;
}

// The token of the threadgroup's row.
inline int token_of(constant AttentionParams &p, Work work, int row) {
    return work.first_token + int(uint(work.first_member + row) / uint(p.group));
}

// A row that the threadgroup lacks stands for its last.
inline HeadBits fetch_query(constant AttentionParams &p, const device uchar *q, Work work, int row,
                            Place at) {
    const int kept = min(row, work.rows - 1), i = token_of(p, work, kept);
    const int head = (work.kv_head + work.first_token - i) * p.group + work.first_member + kept;
    const long first = head_at(p.q, work.chunk.tokens.row, work.chunk.tokens.start + i, head);
    return fetch_head(p, q, p.q, first, p.turned, at);
}

// The query of the chunk's token i, scaled so that its scores are powers of 2.
inline Head query_of(constant AttentionParams &p, HeadBits bits, Rope rope, Chunk chunk, int i,
                     Place at) {
    Head x = roped(p, decoded(bits, p.q.dtype), rope, p.q_norm, chunk.start + i, at);
    UNROLL for (int j = 0; j < PAIRS; ++j) x.pair[j] *= p.scale * LOG2_E;
    return x;
}

// Where a cell's head starts in both caches, in units of 16 bytes.
inline int unit_at(constant AttentionParams &p, Cell cell, int kv_head) {
    return cell.page * p.page_units + cell.row * p.row_units + kv_head * p.head_units;
}

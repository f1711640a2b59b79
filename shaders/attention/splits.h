// How threadgroups share the queries and the keys, after Dao et al.'s Flash-Decoding.
//
// A row is one query head of one token. The splits take turns at the keys, 2^split_shift at a time,
// so a short cache leaves the later ones with nothing to do.
#pragma once

#include "entry.h"

// The top score before any key. It is finite, so that a hidden key's -inf always weighs 0.
#define NO_SCORE (-3.0e38f)

// x / n, given the inverse ceil(2^31 / n), if x * n < 2^31.
inline int divided(int x, uint inverse) {
    return int(mulhi(2u * uint(x), inverse));
}

// One past the last key that the splits cover for the chunk's token i.
inline int cached_end(constant AttentionParams &p, Chunk chunk, int i) {
    const int end = visible_keys(p, chunk, i).end;
    return p.stepping ? min(end, chunk.start) : end;
}

// How many partial results each row of a live chunk has. A step's own key gives the last.
inline int partials_of(constant AttentionParams &p, Chunk chunk) {
    const int keys =
        cached_end(p, chunk, chunk.tokens.length - 1) - visible_keys(p, chunk, 0).begin;
    return min(((max(keys, 1) - 1) >> p.split_shift) + 1, p.splits) + p.stepping;
}

// A `Step` is the usual call with one token in each row, and no offsets.
inline Span step_at(Place at) {
    return row_span(int(at.group.x), 1, 1);
}

// A row's number among all those of the call. The planner keeps its partial results within 31 bits.
inline int row_number(constant AttentionParams &p, Span span, int token, int head) {
    return (span.row * p.batch.tokens + span.token + token) * p.heads + head;
}

// What a softmax is divided by: the total of the weights, and the sink's.
inline float with_sink(constant AttentionParams &p, const device uchar *sinks, int head, float top,
                       float total) {
    if (!p.sinks.present)
        return total;
    return total + exp2(fma(load_any(sinks, p.sinks.dtype, head), LOG2_E, -top));
}

// The gate's sigmoid.
inline float opening(float logit) {
    return fast::divide(1.0f, 1.0f + exp2(-LOG2_E * logit));
}

// A threadgroup's rows and keys, in a grid of [spans, kv_heads * parts, splits].
struct Work {
    Span span;
    Chunk chunk;
    int kv_head, first_head;
    int rows;  // at most 0, if it has nothing to do
    Keys keys; // from its first turn to the last key that any of its rows sees
};

// The token of a threadgroup's row, counted within the span. A row that it lacks stands for its
// last.
inline int token_of(constant AttentionParams &p, Work work, int row) {
    return divided(min(row, work.rows - 1), p.members_inverse);
}

inline int head_of(constant AttentionParams &p, Work work, int row) {
    return work.first_head + min(row, work.rows - 1) - token_of(p, work, row) * p.members;
}

inline Keys keys_of(constant AttentionParams &p, Work work, int row) {
    return visible_keys(p, work.chunk, work.span.first + token_of(p, work, row));
}

inline int number_of(constant AttentionParams &p, Work work, int row) {
    return row_number(p, work.span, token_of(p, work, row), head_of(p, work, row));
}

// The index in `stats` of one of a row's partial results.
inline int partial_of(constant AttentionParams &p, Work work, int row, int split) {
    return number_of(p, work, row) * (p.splits + p.stepping) + split;
}

template <int Dim, bool Step>
inline Work work_at(constant AttentionParams &p, const device int *start_pos,
                    const device int *offsets, const device int *lengths, const device int *slots,
                    Place at) {
    Work work;
    // Later tokens see more keys, so they go first.
    const int number = p.spans - 1 - int(at.group.x);
    if (Step)
        work.span = step_at(at);
    else if (p.spans_per_row > 0)
        work.span = row_span(number, p.span, p.spans_per_row);
    else
        work.span = span_at(p.batch, offsets, number, p.span, 0, at);
    work.chunk = known<Dim>(
        chunk_at(p, start_pos, offsets, lengths, slots, work.span.sequence, int(at.lane)));
    work.span.row = Step ? work.span.row : work.chunk.tokens.row;
    work.span.token += !Step && p.spans_per_row > 0 ? work.chunk.tokens.start : 0;
    work.kv_head = divided(int(at.group.y), p.parts_inverse);
    const int member = (int(at.group.y) - work.kv_head * p.parts) * p.members;
    const int first = work.span.first, tokens = min(work.chunk.tokens.length - first, p.span);
    work.first_head = work.kv_head * p.group + member;
    work.rows = 0;
    work.keys.begin = work.keys.end = 0;
    if (first >= 0 && tokens > 0 && int(at.group.z) < partials_of(p, work.chunk)) {
        work.rows = tokens * min(p.members, p.group - member);
        work.keys.begin = visible_keys(p, work.chunk, first).begin;
        work.keys.begin += int(at.group.z) << p.split_shift;
        work.keys.end = cached_end(p, work.chunk, first + tokens - 1);
    }
    return work;
}

// The unchecked cell of one of the threadgroup's keys. With lists of blocks, a span is one token.
inline Cell cell_of(constant AttentionParams &p, const device int *page_table,
                    const device int *blocks, Work work, int key) {
    return key_cell(p, page_table, blocks, work.chunk, work.span.first, key, work.keys.end);
}

// Where a cell's head starts in both caches, in units of 16 bytes.
inline int unit_at(constant AttentionParams &p, Cell cell, int kv_head) {
    return cell.page * p.page_units + cell.row * p.row_units + kv_head * p.head_units;
}

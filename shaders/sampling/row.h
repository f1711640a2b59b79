// A row of logits once it has been scanned, and what one SIMD group learns from its summaries.
#pragma once

#include "segment.h"
#include "topk/topk_group.h"

// A thread reads this many summaries at once, which covers a real vocabulary in one wait.
enum RowBatch { BATCH = 8 };

struct Row {
    const device uchar *logits; // the argument, or the scan's copies
    long start;                 // of the row in `logits`
    int dtype;
    const device uint4 *summaries;
    float sharpness;
    Entry cut; // the filters have removed every token whose entry is less
};

inline bool is_token(constant SampleParams &p, int token) {
    return uint(token) < uint(p.vocabulary);
}

// Where row `index` of a dispatch has its copy, which is padded to whole segments with -inf.
inline long copy_start(constant SampleParams &p, long index) {
    return index * p.segments * SEGMENT;
}

inline Row copied_row(constant SampleParams &p, const device float *copies,
                      const device uint4 *summaries, long index, float sharpness) {
    return {(const device uchar *)copies,
            copy_start(p, index),
            FLOAT32,
            summaries + index * p.segments,
            sharpness,
            0};
}

// The same row as it lies in the argument, for a lane that the scan did not copy.
inline Row uncopied(constant SampleParams &p, Row row, const device uchar *logits, long start) {
    row.logits = logits;
    row.start = start;
    row.dtype = p.logits.dtype;
    return row;
}

inline uint fetch_logit(constant SampleParams &p, Row row, int token) {
    return load_bits(row.logits, row.dtype, row.start + token, is_token(p, token));
}

// The weight, relative to `best`, of a token whose logit has been fetched.
inline float token_weight(Row row, int token, uint fetched, float best) {
    const float logit = from_bits(fetched, row.dtype);
    const bool kept = make_entry(order_key(logit), uint(token)) >= row.cut;
    return kept ? weight_of(logit, best, row.sharpness) : 0.0f;
}

// The mass, relative to `best`, of a segment's tokens that are not listed.
inline float segment_mass(uint4 summary, float best, float sharpness) {
    return as_type<float>(summary.z) * weight_of(key_score(summary.x), best, sharpness);
}

// The order key of a row's best logit, and its first position.
inline uint2 row_best(const device uint4 *summaries, int segments, Place at) {
    uint key = LOWEST_KEY, position = 0;
    for (int first = 0; first < segments; first += 32 * BATCH) {
        uint4 batch[BATCH];
        UNROLL for (int i = 0; i < BATCH; ++i) batch[i] =
            summaries[min(first + 32 * i + int(at.lane), segments - 1)];
        UNROLL for (int i = 0; i < BATCH; ++i) {
            position = batch[i].x > key ? batch[i].y : position;
            key = max(key, batch[i].x);
        }
    }
    const uint best = simd_max(key);
    return uint2(best, simd_min(key == best ? position : 0xffffffffu));
}

// This thread's share of the mass of all a row's segments.
inline float share_of_mass(Row row, int segments, float best, Place at) {
    float sum = 0.0f;
    for (int first = int(at.lane); first < segments; first += 32 * BATCH) {
        UNROLL for (int i = 0; i < BATCH; ++i) {
            const uint4 summary = row.summaries[min(first + 32 * i, segments - 1)];
            const float mass = segment_mass(summary, best, row.sharpness);
            sum += first + 32 * i < segments ? mass : 0.0f;
        }
    }
    return sum;
}

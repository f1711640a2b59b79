#pragma once

#include "common/operand.h"

// A row of logits is summarised in segments, so that a draw reads only one of them again.
// A threadgroup that draws has a thread for every two tokens of a segment.
enum SampleSizes { SEGMENT = 1024, DRAW_THREADS = 512 };

// The filters count tokens in floats, and add up their weights in 64 bits.
enum FilterLimits { MAX_FILTERED = 8388608 };

// `accept` holds one of these too. Its logits, uniforms and tokens have a second axis, the rows.
struct SampleParams {
    Operand logits;                               // [lanes, vocabulary], rows dense
    Operand temperature, uniforms;                // [lanes], or absent
    Operand top_k, top_p, min_p;                  // [lanes], or absent
    Operand counts;                               // [lanes, vocabulary], or absent
    Operand presence_penalty, repetition_penalty; // [lanes], or absent
    Operand tokens;                               // [lanes]
    int32_t lanes, vocabulary;
    int32_t segments; // in a row
};

// A threadgroup of ADJUST_THREADS adjusts one segment.
enum AdjustSizes { ADJUST_THREADS = 256 };

struct AdjustParams {
    Operand logits, adjusted; // [lanes, rows, vocabulary]
    Operand drafts;           // [lanes, rows - 1], or absent, like all that follow
    Operand counts, bias;     // [lanes, vocabulary]
    Operand seen;             // [lanes, words]: bit t % 32 of word t / 32 stands for token t
    Operand allowed;          // [lanes, rows, words]
    Operand repetition_penalty, presence_penalty, frequency_penalty; // [lanes]
    int32_t lanes, rows, vocabulary;
};

struct LogprobsParams {
    Operand logits;                   // [lanes, rows, vocabulary], rows dense
    Operand tokens, logprob;          // [lanes, rows]
    Operand top_logprobs, top_tokens; // [lanes, rows, top]
    int32_t lanes, rows, vocabulary, top;
    int32_t segments; // in a row
    int32_t parts;    // of a row, each of which top-k has made a list for
};

struct UniformsParams {
    Operand seeds;     // [lanes], int32 or int64
    Operand positions; // [lanes]
    Operand values;    // [lanes, draws]
    int32_t lanes, draws;
};

#pragma once

#include "sampling/params.h"

// The limits that the ops of a speculative round share (ops/_round.py checks them).

enum RoundLimits { MAX_ROWS = 64, MAX_CANDIDATES = 32 };

enum SelectorLimits { MAX_RANK = 4096 };

struct SelectorParams {
    Operand logits;                    // [lanes, drafts, vocabulary], rows dense; no anchor's row
    Operand hidden;                    // [lanes, drafts, rank]; no anchor's row
    Operand predecessor, successor;    // [vocabulary, rank]
    Operand anchors;                   // [lanes]
    Operand temperature;               // [lanes], or absent
    Operand uniforms;                  // [lanes, drafts], or absent
    Operand tokens, confidence;        // [lanes, drafts]
    Operand candidates, probabilities; // [lanes, drafts, width]
    int32_t lanes, drafts, width, vocabulary, rank;
    int32_t parts; // partial lists of candidates for each row; GPU only
};

enum VerifyRowsLimits { MAX_DRAFTS = 4096 }; // of all lanes together

struct VerifyRowsParams {
    Operand confidence; // [lanes, drafts]
    Operand cost;       // [lanes * (drafts + 1) + 1]
    Operand intercept;  // [drafts], or absent
    Operand maximum;    // [lanes], or absent
    Operand rows;       // [lanes]
    int32_t lanes, drafts;
    float slope;
    int32_t every_row, lookahead;
};

// A threadgroup that settles a lane has a SIMD group for each row of a wave.
enum AcceptSizes { WAVE_ROWS = 16 };

struct AcceptParams {
    SampleParams sampling; // its logits, uniforms and tokens have drafts + 1 rows a lane
    Operand drafted;       // [lanes, drafts]
    Operand candidates, probabilities; // [lanes, drafts, width]
    Operand rows;                      // [lanes], or absent
    Operand keep, anchors;             // [lanes]
    int32_t drafts, width;
    int32_t first_row, wave_rows; // the rows that this dispatch covers; GPU only
    int32_t scan_stride;          // SIMD groups that share a row; GPU only
    int32_t has_cuts;             // whether accept_filter has run; GPU only
};

struct DynamicConvParams {
    Operand x, residual, y; // [lanes, rows, width], rows dense; the residual may be absent
    Operand base;           // [taps, width], rows dense
    Operand delta;          // [lanes, rows, taps, width / group]
    int32_t lanes, rows, width, taps, group;
};

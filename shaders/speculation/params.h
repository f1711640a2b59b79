#pragma once

#include "common/operand.h"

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

// A row of logits is summarised in segments, so that a draw reads only one of them again.
enum AcceptSizes { SEGMENT = 1024 };

struct AcceptParams {
    Operand logits;                    // [lanes, drafts + 1, vocabulary], rows dense
    Operand drafted;                   // [lanes, drafts]
    Operand candidates, probabilities; // [lanes, drafts, width]
    Operand temperature;               // [lanes], or absent
    Operand uniforms;                  // [lanes, drafts + 1], or absent
    Operand rows;                      // [lanes], or absent
    Operand keep, tokens, anchors;     // [lanes], [lanes, drafts + 1], [lanes]
    int32_t lanes, drafts, width, vocabulary;
    int32_t segments;             // in a row
    int32_t first_row, wave_rows; // the rows that this dispatch covers; GPU only
    int32_t scan_stride;          // SIMD groups that share a row; GPU only
};

#pragma once

#include "common/operand.h"

// The int32 words of a lane: one generating sequence, as the device sees it.
enum LaneField {
    LANE_TOKEN,     // the newest, which the next round runs; -1 once the sequence has ended
    LANE_SLOT,      // of the caches; -1 once it has ended, which makes it padding
    LANE_POSITION,  // of that token
    LANE_REMAINING, // tokens that it may still emit
    LANE_TURN,      // which of its two reports comes next
    LANE_KEPT,      // the tokens that the last round emitted
    LANE_KEPT_SLOT, // LANE_SLOT during that round
    LANE_WORDS,
};

// The words of what a round tells the host about a slot. The tokens follow, and then the notes.
enum ReportField { REPORT_COUNT, REPORT_ADVICE, REPORT_WORDS };

// All are int32, with dense rows.
struct AdvanceParams {
    Operand lanes;  // [count, LANE_WORDS]
    Operand tokens; // [count, rows]; -1 ends a lane's
    Operand stops;  // [count, ceil(vocabulary / 32)]: a bit for each token
    Operand advice; // [count], or absent
    Operand counts; // [count, vocabulary], or absent
    Operand notes;  // [count, rows, width], or absent: words that go to the host with each token
    Operand
        reports; // [slots, 2, >= REPORT_WORDS + rows * (1 + width)]; rounds take the two in turn
    int32_t count, rows, vocabulary, slots, width;
};

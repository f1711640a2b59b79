// Ends one lane's round, in a shader and on the CPU alike.
#pragma once

#include "params.h"

inline void advance_lane(constant AdvanceParams &p, device int *lanes, const device int *tokens,
                         const device int *stops, const device int *advice, device int *counts,
                         const device int *notes, device int *reports, int index) {
    device int *lane = lanes + index * p.lanes.stride[0];
    const int slot = lane[LANE_SLOT], turn = lane[LANE_TURN] & 1, remaining = lane[LANE_REMAINING];
    const bool live = slot >= 0 && slot < p.slots;
    lane[LANE_KEPT_SLOT] = live ? slot : -1;
    if (!live)
        return;
    device int *report = reports + slot * p.reports.stride[0] + turn * p.reports.stride[1];
    int kept = 0, newest = -1;
    bool stopped = false;
    while (kept < p.rows && kept < remaining && !stopped) {
        const int token = tokens[index * p.tokens.stride[0] + kept];
        if (token < 0 || token >= p.vocabulary)
            break;
        stopped = ((stops[index * p.stops.stride[0] + token / 32] >> (token % 32)) & 1) != 0;
        if (p.counts.present)
            counts[index * p.counts.stride[0] + token] += 1;
        for (int word = 0; word < p.width; ++word)
            report[REPORT_WORDS + p.rows + kept * p.width + word] =
                notes[index * p.notes.stride[0] + kept * p.notes.stride[1] + word];
        report[REPORT_WORDS + kept++] = newest = token;
    }
    report[REPORT_COUNT] = kept;
    report[REPORT_ADVICE] = p.advice.present ? advice[index * p.advice.stride[0]] : 0;

    const bool ended = stopped || kept == 0 || kept == remaining;
    lane[LANE_TOKEN] = ended ? -1 : newest;
    lane[LANE_SLOT] = ended ? -1 : slot;
    lane[LANE_POSITION] = int(unsigned(lane[LANE_POSITION]) + unsigned(kept));
    lane[LANE_REMAINING] = remaining - kept;
    lane[LANE_TURN] = turn ^ 1;
    lane[LANE_KEPT] = kept;
}

// What both kernels of accept know about a lane and a row.
#pragma once

#include "common/order_key.h"
#include "params.h"
#include "sampling.h"

// A segment's summary is a uint4 of: its best logit's order key; that logit's first position; and,
// in a sampling lane, the bits of the summed weights, relative to that logit, of its tokens other
// than the row's candidates. Those are left out so that the residual needs no cancellation.
inline long summary_row(constant AcceptParams &p, int lane, int row) {
    return (long(lane) * p.wave_rows + (row - p.first_row)) * p.segments;
}

// One thread's share of a lane's small operands, as they lie in memory.
struct Fetched {
    int2 progress; // `keep` and the last token if an earlier wave ended the lane, or else zeros
    int rows;
    int2 drafts;   // at this thread's lane of the SIMD group, and 32 further on
    int candidate; // of the row, likewise
    uint temperature;
};

inline int draft_at(constant AcceptParams &p, const device int *drafted, int lane, int row) {
    return row < p.drafts ? drafted[lane * p.drafted.stride[0] + row * p.drafted.stride[1]] : -1;
}

inline Fetched fetch_lane(constant AcceptParams &p, const device int *drafted,
                          const device int *candidates, const device uchar *temperature,
                          const device int *rows, const device int2 *progress, int lane, int row,
                          Place at) {
    const int own = int(at.lane);
    const bool sampling = p.temperature.present && p.uniforms.present;
    Fetched fetched;
    fetched.progress = p.first_row > 0 ? progress[lane] : int2(0, 0);
    fetched.rows = p.rows.present ? rows[lane * p.rows.stride[0]] : int(MAX_ROWS);
    fetched.drafts = int2(draft_at(p, drafted, lane, own), draft_at(p, drafted, lane, own + 32));
    fetched.candidate = -1;
    if (sampling && row < p.drafts && own < p.width)
        fetched.candidate = candidates[lane * p.candidates.stride[0] +
                                       row * p.candidates.stride[1] + own * p.candidates.stride[2]];
    fetched.temperature =
        fetch_any(sampling, temperature, p.temperature.dtype, lane * p.temperature.stride[0]);
    return fetched;
}

inline bool is_token(constant AcceptParams &p, int token) {
    return uint(token) < uint(p.vocabulary);
}

// How many of a lane's drafts are tried. A whole SIMD group calls this.
inline int drafts_tried(constant AcceptParams &p, Fetched fetched, Place at) {
    const int later = is_token(p, fetched.drafts.y) ? int(MAX_ROWS) : int(at.lane) + 32;
    const int missing = simd_min(is_token(p, fetched.drafts.x) ? later : int(at.lane));
    return min(missing, max(fetched.rows, 1) - 1);
}

// What both kernels of accept know about a lane and a row.
#pragma once

#include "order_key.h"
#include "params/accept.h"
#include "sampling.h"

// A segment's summary is a uint4 of: its best logit's order key; that logit's first position; and,
// in a sampling lane, the bits of the summed weights, relative to that logit, of its tokens other
// than the row's candidates. Those are left out so that the residual needs no cancellation.
inline long summary_row(constant AcceptParams &p, int lane, int row) {
    return (long(lane) * p.wave_rows + (row - p.first_row)) * p.segments;
}

// A lane's progress is an int2: `keep` and the last token once it has ended, and zeros until then.
inline int2 progress_of(constant AcceptParams &p, const device int2 *progress, int lane) {
    return p.first_row > 0 ? progress[lane] : int2(0, 0);
}

inline float lane_sharpness(constant AcceptParams &p, const device uchar *temperature, int lane) {
    if (!p.temperature.present || !p.uniforms.present)
        return 0.0f;
    return sharpness_of(temperature, p.temperature.dtype, lane * p.temperature.stride[0]);
}

inline int draft_at(constant AcceptParams &p, const device int *drafted, int lane, int row) {
    return drafted[lane * p.drafted.stride[0] + row * p.drafted.stride[1]];
}

// How many of a lane's drafts are tried. A whole SIMD group calls this.
inline int drafts_tried(constant AcceptParams &p, const device int *drafted, const device int *rows,
                        int lane, Place at) {
    int tried =
        p.rows.present ? clamp(rows[lane * p.rows.stride[0]], 1, p.drafts + 1) - 1 : p.drafts;
    for (int row = int(at.lane); row < p.drafts; row += 32) {
        if (uint(draft_at(p, drafted, lane, row)) >= uint(p.vocabulary))
            tried = min(tried, row);
    }
    return simd_min(tried);
}

// Candidate `which` of a row, or -1 if there is none.
inline int candidate_at(constant AcceptParams &p, const device int *candidates, int lane, int row,
                        int which) {
    if (row >= p.drafts || which >= p.width)
        return -1;
    const int token = candidates[lane * p.candidates.stride[0] + row * p.candidates.stride[1] +
                                 which * p.candidates.stride[2]];
    return uint(token) < uint(p.vocabulary) ? token : -1;
}

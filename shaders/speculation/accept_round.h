// What the kernels of accept know about a lane and a row.
#pragma once

#include "params.h"
#include "sampling/row.h"

// A row's place in the scratch of its wave.
inline long wave_index(constant AcceptParams &p, int lane, int row) {
    return long(lane) * p.wave_rows + (row - p.first_row);
}

inline long row_start(constant AcceptParams &p, int lane, int row) {
    return lane * p.sampling.logits.stride[0] + row * p.sampling.logits.stride[1];
}

// One thread's share of a lane's small operands, as they lie in memory.
struct Fetched {
    int2 progress; // `keep` and the last token if an earlier wave ended the lane, or else zeros
    int rows;
    int2 drafts;   // at this thread's lane of the SIMD group, and 32 further on
    int candidate; // of the row, likewise
};

inline int draft_at(constant AcceptParams &p, const device int *drafted, int lane, int row) {
    return row < p.drafts ? drafted[lane * p.drafted.stride[0] + row * p.drafted.stride[1]] : -1;
}

inline Fetched fetch_lane(constant AcceptParams &p, const device int *drafted,
                          const device int *candidates, const device int *rows,
                          const device int2 *progress, int lane, int row, Place at) {
    const int own = int(at.lane);
    Fetched fetched;
    fetched.progress = p.first_row > 0 ? progress[lane] : int2(0, 0);
    fetched.rows = p.rows.present ? rows[lane * p.rows.stride[0]] : int(MAX_ROWS);
    fetched.drafts = int2(draft_at(p, drafted, lane, own), draft_at(p, drafted, lane, own + 32));
    fetched.candidate = -1;
    if (p.sampling.uniforms.present && row < p.drafts && own < p.width)
        fetched.candidate = candidates[lane * p.candidates.stride[0] +
                                       row * p.candidates.stride[1] + own * p.candidates.stride[2]];
    return fetched;
}

// How many of a lane's drafts are tried. A whole SIMD group calls this.
inline int drafts_tried(constant AcceptParams &p, Fetched fetched, Place at) {
    const int later = is_token(p.sampling, fetched.drafts.y) ? int(MAX_ROWS) : int(at.lane) + 32;
    const int missing = simd_min(is_token(p.sampling, fetched.drafts.x) ? later : int(at.lane));
    return min(missing, max(fetched.rows, 1) - 1);
}

// This thread's candidate, if the row has a draft to try, or else -1.
inline int candidate_of(constant AcceptParams &p, Fetched fetched, int row, int tried) {
    return row < tried && is_token(p.sampling, fetched.candidate) ? fetched.candidate : -1;
}

// accept, first stage: one pass over the logits, in which each SIMD group summarises segments.
#include "accept_round.h"

template <typename T>
KERNEL void
accept_scan(constant AcceptParams &p, const device T *logits, const device int *drafted,
            const device int *candidates, const device uchar *temperature, const device int *top_k,
            const device uchar *top_p, const device uchar *min_p, const device int *counts,
            const device uchar *presence_penalty, const device uchar *repetition_penalty,
            const device int *rows, const device int2 *progress, device uint4 *summaries,
            device float *copies, Place at) {
    constant SampleParams &s = p.sampling;
    const int lane = int(at.group.z), row = p.first_row + int(at.group.y), own = int(at.lane);
    const Fetched fetched = fetch_lane(p, drafted, candidates, rows, progress, lane, row, at);
    const Settings settings = read_settings(s, temperature, top_k, top_p, min_p, presence_penalty,
                                            repetition_penalty, lane);
    const int tried = drafts_tried(p, fetched, at);
    if (fetched.progress.x || row > tried)
        return;
    const Marked marked = {
        candidate_of(p, fetched, row, tried),
        int2(own < row ? fetched.drafts.x : -1, own + 32 < row ? fetched.drafts.y : -1)};
    const long index = wave_index(p, lane, row);
    logits += row_start(p, lane, row);
    summaries += index * s.segments;

    const int first = int(at.group.x * (at.threads / 32) + at.simd);
    for (int segment = first; segment < s.segments; segment += p.scan_stride) {
        const int start = segment * SEGMENT;
        float x[32];
        load_segment(logits + start, s.vocabulary - start, s.logits.aligned != 0, x, at);
        const uint4 summary = summarise(s, settings, x, start, counts, lane, marked, copies,
                                        copy_start(s, index), at);
        if (at.lane == 0)
            summaries[segment] = summary;
    }
}

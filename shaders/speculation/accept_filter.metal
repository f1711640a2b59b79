// accept, between its stages if filters are given: one threadgroup of DRAW_THREADS a row.
#include "accept_round.h"
#include "sampling/filter.h"

KERNEL void accept_filter(constant AcceptParams &p, const device int *drafted,
                          const device int *candidates, const device uchar *temperature,
                          const device int *top_k, const device uchar *top_p,
                          const device uchar *min_p, const device uchar *presence_penalty,
                          const device uchar *repetition_penalty, const device int *rows,
                          const device int2 *progress, const device uint4 *summaries,
                          const device float *copies, device uint4 *kept, device uint2 *cuts,
                          threadgroup FilterShared &shared, Place at) {
    constant SampleParams &s = p.sampling;
    const int lane = int(at.group.y), row = p.first_row + int(at.group.x);
    const Fetched fetched = fetch_lane(p, drafted, candidates, rows, progress, lane, row, at);
    const Settings settings = read_settings(s, temperature, top_k, top_p, min_p, presence_penalty,
                                            repetition_penalty, lane);
    const int tried = drafts_tried(p, fetched, at);
    if (fetched.progress.x || row > tried)
        return;
    const long index = wave_index(p, lane, row);
    const Row copy = copied_row(s, copies, summaries, index, settings.sharpness);
    const uint2 best = row_best(copy.summaries, settings.filtered ? s.segments : 0, at);
    kept += index * s.segments;

    Entry cut = 0;
    if (isfinite(key_score(best.x))) {
        const int listed = candidate_of(p, fetched, row, tried);
        cut = filter_row(s, settings, copy, best, listed, kept, shared, at);
    } else {
        for (int segment = int(at.index); segment < s.segments; segment += DRAW_THREADS)
            kept[segment] = copy.summaries[segment];
    }
    if (at.index == 0)
        cuts[index] = uint2(entry_key(cut), entry_index(cut));
}

// sample, first stage: one pass over the logits, in which each SIMD group summarises a segment.
#include "row.h"

template <typename T>
KERNEL void sample_scan(constant SampleParams &p, const device T *logits,
                        const device uchar *temperature, const device int *top_k,
                        const device uchar *top_p, const device uchar *min_p,
                        const device int *counts, const device uchar *presence_penalty,
                        const device uchar *repetition_penalty, device uint4 *summaries,
                        device float *copies, Place at) {
    const int lane = int(at.group.y), segment = int(at.group.x * (at.threads / 32) + at.simd);
    if (segment >= p.segments)
        return;
    const int start = segment * SEGMENT;
    float x[32];
    load_segment(logits + (lane * p.logits.stride[0] + start), p.vocabulary - start,
                 p.logits.aligned != 0, x, at);
    const Settings settings = read_settings(p, temperature, top_k, top_p, min_p, presence_penalty,
                                            repetition_penalty, lane);
    const Marked none = {-1, int2(-1, -1)};
    const uint4 summary =
        summarise(p, settings, x, start, counts, lane, none, copies, copy_start(p, lane), at);
    if (at.lane == 0)
        summaries[long(lane) * p.segments + segment] = summary;
}

// sample, second stage, one threadgroup of DRAW_THREADS a lane: filters the row, and draws from it.
#include "draw.h"
#include "filter.h"

KERNEL void sample_draw(constant SampleParams &p, const device uchar *logits,
                        const device uchar *temperature, const device uchar *uniforms,
                        const device int *top_k, const device uchar *top_p,
                        const device uchar *min_p, const device uchar *presence_penalty,
                        const device uchar *repetition_penalty, const device uint4 *summaries,
                        const device float *copies, device uint4 *kept, device int *tokens,
                        threadgroup FilterShared &shared, Place at) {
    const int lane = int(at.group.x);
    const long first_summary = long(lane) * p.segments;
    const uint u = fetch_setting(uniforms, p.uniforms, lane);
    const Settings settings = read_settings(p, temperature, top_k, top_p, min_p, presence_penalty,
                                            repetition_penalty, lane);
    const uint2 first = row_best(summaries + first_summary, p.segments, at);
    const float best = key_score(first.x);

    int token = isfinite(best) ? int(first.y) : -1;
    if (settings.sharpness > 0.0f && isfinite(best)) {
        Row row = copied_row(p, copies, summaries, lane, settings.sharpness);
        if (!is_copied(settings))
            row = uncopied(p, row, logits, lane * p.logits.stride[0]);
        if (settings.filtered) {
            row.cut = filter_row(p, settings, row, first, -1, kept + first_summary, shared, at);
            row.summaries = kept + first_summary;
            threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
        }
        const float total = simd_sum(share_of_mass(row, p.segments, best, at));
        const Distribution all = {best, total, 0, -1, 0.0f};
        token = draw(p, row, all, to_unit(from_bits(u, p.uniforms.dtype)), shared.search, at);
    }
    if (at.index == 0)
        tokens[lane * p.tokens.stride[0]] = token;
}

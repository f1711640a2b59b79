// logprobs: a log-softmax in two stages, on the segment summaries that sampling uses.
#include "row.h"
#include "topk/topk_merge.h"

// Each SIMD group summarises a segment, at temperature 1. The grid is [segments, rows, lanes].
template <typename T>
KERNEL void logprobs_scan(constant LogprobsParams &p, const device T *logits,
                          device uint4 *summaries, Place at) {
    const long lane = at.group.z, row = at.group.y;
    const int segment = int(at.group.x * (at.threads / 32) + at.simd), start = segment * SEGMENT;
    if (segment >= p.segments)
        return;
    float x[32];
    load_segment(logits + (lane * p.logits.stride[0] + row * p.logits.stride[1] + start),
                 p.vocabulary - start, p.logits.aligned != 0, x, at);
    const uint best = first_best(x, at).x;
    const float mass = mass_of(x, 0u, key_score(best), LOG2_E);
    if (at.lane == 0)
        summaries[(lane * p.rows + row) * p.segments + segment] =
            uint4(best, 0u, as_type<uint>(mass), 0u);
}

// One SIMD group a row adds up the summaries, and merges the lists that top-k made of its parts.
KERNEL void logprobs_finish(constant LogprobsParams &p, const device uchar *logits,
                            const device int *tokens, const device uint4 *summaries,
                            const device float *values, const device int *indices,
                            device float *logprob, device float *top_logprobs,
                            device int *top_tokens, Place at) {
    const long lane = at.group.y, row = at.group.x, index = lane * p.rows + row;
    const int token = tokens[lane * p.tokens.stride[0] + row * p.tokens.stride[1]];
    const Row whole = {logits,         lane * p.logits.stride[0] + row * p.logits.stride[1],
                       p.logits.dtype, summaries + index * p.segments,
                       LOG2_E,         0};
    const bool known = uint(token) < uint(p.vocabulary);
    const uint logit_bits = load_bits(logits, whole.dtype, whole.start + token, known);
    const float best = key_score(row_best(whole.summaries, p.segments, at).x);
    const float log_total = log(simd_sum(share_of_mass(whole, p.segments, best, at)));

    const float logit = fmax(from_bits(logit_bits, whole.dtype), -INFINITY);
    if (at.lane == 0)
        logprob[lane * p.logprob.stride[0] + row * p.logprob.stride[1]] =
            known && isfinite(best) ? (logit - best) - log_total : as_type<float>(NAN_BITS);
    if (p.top == 0)
        return;
    const long lists = index * p.parts * p.top;
    const Ranked ranked =
        topk_merge(values + lists, indices + lists, uint(p.parts), uint(p.top), at.lane);
    const bool listed = isfinite(best) && isfinite(ranked.value);
    if (at.lane < uint(p.top)) {
        top_logprobs[lane * p.top_logprobs.stride[0] + row * p.top_logprobs.stride[1] +
                     at.lane * p.top_logprobs.stride[2]] =
            listed ? (ranked.value - best) - log_total : -INFINITY;
        top_tokens[lane * p.top_tokens.stride[0] + row * p.top_tokens.stride[1] +
                   at.lane * p.top_tokens.stride[2]] = listed ? ranked.index : -1;
    }
}

// accept, second stage, one threadgroup a lane: each SIMD group judges one row from its summaries,
// and then all of them draw the last token from the first row that did not accept.
#include "accept_draw.h"

// A thread reads this many summaries at once, which covers a real vocabulary in one wait.
enum SettleBatch { BATCH = 8 };

struct SettleShared {
    int accepted[WAVE_ROWS];
    int tokens[WAVE_ROWS]; // each row's first best, or -1 if that is not finite
    Distribution rows[WAVE_ROWS];
    SearchShared search;
};

// The order key of a row's best logit, and its first position.
inline uint2 row_best(const device uint4 *summaries, int segments, Place at) {
    uint key = LOWEST_KEY, position = 0;
    for (int first = 0; first < segments; first += 32 * BATCH) {
        uint4 batch[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
            batch[i] = summaries[min(first + 32 * i + int(at.lane), segments - 1)];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            position = batch[i].x > key ? batch[i].y : position;
            key = max(key, batch[i].x);
        }
    }
    const uint best = simd_max(key);
    return uint2(best, simd_min(key == best ? position : 0xffffffffu));
}

// This thread's share of the mass of a row's tokens other than its candidates.
inline float mass_of_others(Source source, int segments, float best, Place at) {
    float sum = 0.0f;
    for (int first = int(at.lane); first < segments; first += 32 * BATCH) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const uint4 summary = source.summaries[min(first + 32 * i, segments - 1)];
            const float mass = other_mass(summary, best, source.sharpness);
            sum += first + 32 * i < segments ? mass : 0.0f;
        }
    }
    return sum;
}

// Rejection sampling at one row: whether `token` stands. That is the draft, or -1 at the row after
// the last. Each thread brings one candidate (or -1) and its probability.
inline bool judge_sampled(constant AcceptParams &p, Source source, float best, int token, float u,
                          int candidate, float probability, threadgroup Distribution &row,
                          Place at) {
    const uint own = fetch_logit(p, source, candidate), drafted = fetch_logit(p, source, token);

    // A token that is listed twice gets both shares, in its first place.
    float q = 0.0f, drafted_q = 0.0f;
    bool counts = candidate >= 0;
    for (int first = 0; first < p.width; first += 8) {
#pragma unroll
        for (int which = 0; which < 8; ++which) {
            const int other = simd_shuffle(candidate, ushort(first + which));
            const float share = simd_shuffle(probability, ushort(first + which));
            q += other == candidate ? share : 0.0f;
            drafted_q += other == token ? share : 0.0f;
            counts = counts && !(other == candidate && first + which < int(at.lane));
        }
    }
    const float others = mass_of_others(source, p.segments, best, at);
    const float weight =
        counts ? weight_of(decode(own, p.logits.dtype), best, source.sharpness) : 0.0f;
    const float whole = simd_sum(others + weight);
    const float residual = max(weight - q * whole, 0.0f);
    const float left = simd_sum(others + residual);

    row.candidates[at.lane] = counts ? candidate : -1;
    row.masses[at.lane] = left > 0.0f ? residual : weight;
    if (at.lane == 0) {
        row.best = best;
        row.total = left > 0.0f ? left : whole;
    }
    const float drafted_weight = weight_of(decode(drafted, p.logits.dtype), best, source.sharpness);
    return token >= 0 && u * drafted_q * whole < drafted_weight;
}

inline Source source_of(constant AcceptParams &p, const device uchar *logits,
                        const device uint4 *summaries, int lane, int row, float sharpness) {
    const Source source = {logits, summaries + summary_row(p, lane, row),
                           lane * p.logits.stride[0] + row * p.logits.stride[1], sharpness};
    return source;
}

// Needs 32 * WAVE_ROWS threads. The last wave writes the results, and any other its progress.
KERNEL void accept_settle(constant AcceptParams &p, const device uchar *logits,
                          const device int *drafted, const device int *candidates,
                          const device uchar *probabilities, const device uchar *temperature,
                          const device uchar *uniforms, const device int *rows,
                          const device uint4 *summaries, const device int2 *progress,
                          device int2 *progress_out, device int *keep, device int *tokens,
                          device int *anchors, threadgroup SettleShared &shared, Place at) {
    const int lane = int(at.group.x), column = int(at.index), own = int(at.lane);
    const int row = p.first_row + min(int(at.simd), p.wave_rows - 1);

    const Fetched fetched =
        fetch_lane(p, drafted, candidates, temperature, rows, progress, lane, row, at);
    const int row_draft = draft_at(p, drafted, lane, row);
    const bool sampling = p.uniforms.present != 0;
    const long uniform_row = lane * p.uniforms.stride[0], uniform_step = p.uniforms.stride[1];
    const uint u =
        fetch_any(sampling, uniforms, p.uniforms.dtype, uniform_row + row * uniform_step);
    const uint last_u =
        fetch_any(sampling, uniforms, p.uniforms.dtype, uniform_row + p.drafts * uniform_step);
    const uint probability =
        fetch_any(sampling && row < p.drafts && own < p.width, probabilities, p.probabilities.dtype,
                  lane * p.probabilities.stride[0] + row * p.probabilities.stride[1] +
                      own * p.probabilities.stride[2]);
    // Found before it is known whether the scan reached the row; if not, it goes unused.
    const uint2 first = row_best(summaries + summary_row(p, lane, row),
                                 int(at.simd) < p.wave_rows ? p.segments : 0, at);

    const float sharpness = sharpness_of(decode(fetched.temperature, p.temperature.dtype));
    const int tried = drafts_tried(p, fetched, at);
    int2 outcome = fetched.progress;
    const int count = outcome.x ? 0 : min(p.wave_rows, tried + 1 - p.first_row);
    if (int(at.simd) < count) {
        const float best = key_score(first.x);
        const int token = row < tried ? row_draft : -1;
        bool accepted = isfinite(best) && int(first.y) == token;
        if (sharpness > 0.0f && isfinite(best))
            accepted = judge_sampled(
                p, source_of(p, logits, summaries, lane, row, sharpness), best, token,
                to_unit(decode(u, p.uniforms.dtype)),
                row < tried && is_token(p, fetched.candidate) ? fetched.candidate : -1,
                to_unit(decode(probability, p.probabilities.dtype)), shared.rows[at.simd], at);
        if (own == 0) {
            shared.accepted[at.simd] = accepted ? 1 : 0;
            shared.tokens[at.simd] = isfinite(best) ? int(first.y) : -1;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int stop = simd_min(own < count && !shared.accepted[own] ? own : int(WAVE_ROWS));
    if (stop < WAVE_ROWS) {
        outcome = int2(p.first_row + stop + 1, shared.tokens[stop]);
        if (sharpness > 0.0f && outcome.y >= 0)
            outcome.y = draw(
                p, source_of(p, logits, summaries, lane, p.first_row + stop, sharpness),
                shared.rows[stop], to_unit(decode(last_u, p.uniforms.dtype)), shared.search, at);
    }

    if (!p.keep.present) {
        if (column == 0)
            progress_out[lane] = outcome;
        return;
    }
    const int draft = at.simd == 0 ? fetched.drafts.x : fetched.drafts.y;
    if (column <= p.drafts)
        tokens[lane * p.tokens.stride[0] + column * p.tokens.stride[1]] =
            column + 1 < outcome.x ? draft : (column + 1 == outcome.x ? outcome.y : -1);
    if (column == 0) {
        keep[lane * p.keep.stride[0]] = outcome.x;
        anchors[lane * p.anchors.stride[0]] = outcome.y;
    }
}

// accept, second stage, one threadgroup a lane: each SIMD group judges one row from its summaries,
// and then all of them draw the last token from the first row that did not accept.
#include "accept_round.h"
#include "sampling/draw.h"

static_assert(32 * WAVE_ROWS == DRAW_THREADS, "the threads that judge a wave also draw");

// What is left to draw from at a row that did not accept: every thread's part of a Distribution.
struct Residual {
    float best, total;
    int candidates[MAX_CANDIDATES]; // each token at most once, and otherwise -1
    float masses[MAX_CANDIDATES];
};

struct SettleShared {
    int accepted[WAVE_ROWS];
    int tokens[WAVE_ROWS]; // each row's first best, or -1 if that is not finite
    Residual residuals[WAVE_ROWS];
    SearchShared search;
};

// Rejection sampling at one row: whether `token` stands. That is the draft, or -1 at the row after
// the last. Each thread brings one candidate (or -1) and its probability.
inline bool judge_sampled(constant AcceptParams &p, Row row, float best, int token, float u,
                          int candidate, float probability, threadgroup Residual &rest, Place at) {
    const uint own = fetch_logit(p.sampling, row, candidate);
    const uint drafted = fetch_logit(p.sampling, row, token);

    // A token that is listed twice gets both shares, in its first place.
    float q = 0.0f, drafted_q = 0.0f;
    bool counts = candidate >= 0;
    for (int first = 0; first < p.width; first += 8) {
        UNROLL for (int which = 0; which < 8; ++which) {
            const int other = simd_shuffle(candidate, ushort(first + which));
            const float share = simd_shuffle(probability, ushort(first + which));
            q += other == candidate ? share : 0.0f;
            drafted_q += other == token ? share : 0.0f;
            counts = counts && !(other == candidate && first + which < int(at.lane));
        }
    }
    const float others = share_of_mass(row, p.sampling.segments, best, at);
    const float weight = counts ? token_weight(row, candidate, own, best) : 0.0f;
    const float whole = simd_sum(others + weight);
    const float residual = max(weight - q * whole, 0.0f);
    const float left = simd_sum(others + residual);

    rest.candidates[at.lane] = counts ? candidate : -1;
    rest.masses[at.lane] = left > 0.0f ? residual : weight;
    if (at.lane == 0) {
        rest.best = best;
        rest.total = left > 0.0f ? left : whole;
    }
    return token >= 0 && u * drafted_q * whole < token_weight(row, token, drafted, best);
}

// Where the earlier stages have left a wave's rows.
struct Wave {
    const device uchar *logits;
    const device float *copies;
    const device uint4 *summaries;
    const device uint2 *cuts;
};

inline Row row_of(constant AcceptParams &p, Wave wave, int lane, int row, float sharpness) {
    const long index = wave_index(p, lane, row);
    Row found = copied_row(p.sampling, wave.copies, wave.summaries, index, sharpness);
    if (p.has_cuts)
        found.cut = make_entry(wave.cuts[index].x, wave.cuts[index].y);
    const bool copied = (p.has_cuts || p.sampling.counts.present) && found.summaries[0].w != 0u;
    return copied ? found : uncopied(p.sampling, found, wave.logits, row_start(p, lane, row));
}

// Needs DRAW_THREADS threads. The last wave writes the results, and any other its progress.
KERNEL void accept_settle(constant AcceptParams &p, const device uchar *logits,
                          const device int *drafted, const device int *candidates,
                          const device uchar *probabilities, const device uchar *temperature,
                          const device uchar *uniforms, const device int *rows,
                          const device uint4 *summaries, const device float *copies,
                          const device uint2 *cuts, const device int2 *progress,
                          device int2 *progress_out, device int *keep, device int *tokens,
                          device int *anchors, threadgroup SettleShared &shared, Place at) {
    constant SampleParams &s = p.sampling;
    const Wave wave = {logits, copies, summaries, cuts};
    const int lane = int(at.group.x), column = int(at.index), own = int(at.lane);
    const int row = p.first_row + min(int(at.simd), p.wave_rows - 1);

    const Fetched fetched = fetch_lane(p, drafted, candidates, rows, progress, lane, row, at);
    const int row_draft = draft_at(p, drafted, lane, row);
    const bool sampling = s.uniforms.present != 0;
    const uint heat = fetch_setting(temperature, s.temperature, lane);
    const long uniform_row = lane * s.uniforms.stride[0], uniform_step = s.uniforms.stride[1];
    const uint u =
        load_bits(uniforms, s.uniforms.dtype, uniform_row + row * uniform_step, sampling);
    const uint last_u =
        load_bits(uniforms, s.uniforms.dtype, uniform_row + p.drafts * uniform_step, sampling);
    const uint probability =
        load_bits(probabilities, p.probabilities.dtype,
                  lane * p.probabilities.stride[0] + row * p.probabilities.stride[1] +
                      own * p.probabilities.stride[2],
                  sampling && row < p.drafts && own < p.width);
    // Found before it is known whether the scan reached the row; if not, it goes unused.
    const uint2 first = row_best(summaries + wave_index(p, lane, row) * s.segments,
                                 int(at.simd) < p.wave_rows ? s.segments : 0, at);

    const float sharpness = sampling ? sharpness_of(from_bits(heat, s.temperature.dtype)) : 0.0f;
    const int tried = drafts_tried(p, fetched, at);
    int2 outcome = fetched.progress;
    const int count = outcome.x ? 0 : min(p.wave_rows, tried + 1 - p.first_row);
    if (int(at.simd) < count) {
        const float best = key_score(first.x);
        const int token = row < tried ? row_draft : -1;
        bool accepted = isfinite(best) && int(first.y) == token;
        if (sharpness > 0.0f && isfinite(best))
            accepted = judge_sampled(p, row_of(p, wave, lane, row, sharpness), best, token,
                                     to_unit(from_bits(u, s.uniforms.dtype)),
                                     candidate_of(p, fetched, row, tried),
                                     to_unit(from_bits(probability, p.probabilities.dtype)),
                                     shared.residuals[at.simd], at);
        if (own == 0) {
            shared.accepted[at.simd] = accepted ? 1 : 0;
            shared.tokens[at.simd] = isfinite(best) ? int(first.y) : -1;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int stop = simd_min(own < count && !shared.accepted[own] ? own : int(WAVE_ROWS));
    if (stop < WAVE_ROWS) {
        outcome = int2(p.first_row + stop + 1, shared.tokens[stop]);
        if (sharpness > 0.0f && outcome.y >= 0) {
            const threadgroup Residual &rest = shared.residuals[stop];
            const Distribution from = {rest.best, rest.total, p.width, rest.candidates[own],
                                       rest.masses[own]};
            outcome.y = draw(s, row_of(p, wave, lane, p.first_row + stop, sharpness), from,
                             to_unit(from_bits(last_u, s.uniforms.dtype)), shared.search, at);
        }
    }

    if (!p.keep.present) {
        if (column == 0)
            progress_out[lane] = outcome;
        return;
    }
    const int draft = at.simd == 0 ? fetched.drafts.x : fetched.drafts.y;
    if (column <= p.drafts)
        tokens[lane * s.tokens.stride[0] + column * s.tokens.stride[1]] =
            column + 1 < outcome.x ? draft : (column + 1 == outcome.x ? outcome.y : -1);
    if (column == 0) {
        keep[lane * p.keep.stride[0]] = outcome.x;
        anchors[lane * p.anchors.stride[0]] = outcome.y;
    }
}

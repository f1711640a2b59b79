// accept, second stage, one threadgroup a lane: each SIMD group judges one row from its summaries,
// and then all of them draw the last token from the first row that did not accept.
#include "accept_round.h"

enum SettleSizes { WAVE_ROWS = 16 };

// What the threadgroup needs to know of a row. Masses are relative to the weight of `best`.
struct Judgement {
    int accepted;
    int token; // the first best, or -1 if that is not finite
    float best, total;
    int candidates[MAX_CANDIDATES]; // each token at most once, and otherwise -1
    float masses[MAX_CANDIDATES];   // theirs in the distribution to draw from
};

struct SettleShared {
    Judgement rows[WAVE_ROWS];
    float sums[WAVE_ROWS];
    uint ranks[WAVE_ROWS];
    float rests[WAVE_ROWS];
};

// A row as the draw sees it.
struct Source {
    const device uchar *logits;
    const device uint4 *summaries;
    long start; // of the row in `logits`
    float sharpness;
};

struct Pick {
    int index;
    float rest; // of the target, past the mass of the items before
};

inline float other_mass(uint4 summary, float best, float sharpness) {
    return as_type<float>(summary.z) * weight_of(key_score(summary.x), best, sharpness);
}

// The order key of a row's best logit, and its first position.
inline uint2 row_best(const device uint4 *summaries, int segments, Place at) {
    uint key = order_key(-INFINITY), position = 0;
#pragma unroll 8
    for (int segment = int(at.lane); segment < segments; segment += 32) {
        const uint4 summary = summaries[segment];
        position = summary.x > key ? summary.y : position;
        key = max(key, summary.x);
    }
    const uint best = simd_max(key);
    return uint2(best, simd_min(key == best ? position : 0xffffffffu));
}

// Rejection sampling at one row. Each thread brings one candidate and its probability; `token` is
// the draft, or -1 at the row after the last.
inline void judge_sampled(constant AcceptParams &p, Source source, float best, int token, float u,
                          int candidate, float probability, threadgroup Judgement &judgement,
                          Place at) {
    const float own = load_any(source.logits, p.logits.dtype, source.start + max(candidate, 0));
    const float drafted = load_any(source.logits, p.logits.dtype, source.start + max(token, 0));
    float others = 0.0f;
#pragma unroll 8
    for (int segment = int(at.lane); segment < p.segments; segment += 32)
        others += other_mass(source.summaries[segment], best, source.sharpness);
    others = simd_sum(others);

    // A token that is listed twice gets both shares, in its first place.
    float q = 0.0f;
    bool counts = candidate >= 0;
    for (int which = 0; which < p.width; ++which) {
        const bool same = simd_shuffle(candidate, ushort(which)) == candidate;
        const float share = simd_shuffle(probability, ushort(which));
        q += same ? share : 0.0f;
        counts = counts && !(same && which < int(at.lane));
    }
    const float weight = counts ? weight_of(own, best, source.sharpness) : 0.0f;
    const float whole = others + simd_sum(weight);
    const float drafted_q = simd_sum(candidate == token ? probability : 0.0f);
    const float residual = max(weight - q * whole, 0.0f);
    const float left = others + simd_sum(residual);

    judgement.candidates[at.lane] = counts ? candidate : -1;
    judgement.masses[at.lane] = left > 0.0f ? residual : weight;
    if (at.lane == 0) {
        const float drafted_weight = weight_of(drafted, best, source.sharpness);
        judgement.accepted = token >= 0 && u * drafted_q * whole < drafted_weight ? 1 : 0;
        judgement.total = left > 0.0f ? left : whole;
    }
}

inline float segment_mass(constant AcceptParams &p, Source source, const threadgroup Judgement &row,
                          int segment) {
    float mass = other_mass(source.summaries[segment], row.best, source.sharpness);
    for (int which = 0; which < p.width; ++which)
        mass +=
            uint(row.candidates[which]) / uint(SEGMENT) == uint(segment) ? row.masses[which] : 0.0f;
    return mass;
}

// Relative to the segment's best, as in the scan, so that a segment with mass has a token with
// mass.
inline float token_mass(constant AcceptParams &p, Source source, const threadgroup Judgement &row,
                        int token, float top, float scale) {
    const float logit = load_any(source.logits, p.logits.dtype, source.start + token);
    float listed = -1.0f;
    for (int which = 0; which < p.width; ++which)
        listed = row.candidates[which] == token ? row.masses[which] : listed;
    return listed < 0.0f ? weight_of(logit, top, source.sharpness) : listed / scale;
}

// A search of the whole threadgroup for the first item whose running sum exceeds a target, or else
// the last item with mass. The least rank wins: 2 * index for the former, ~(2 * index) otherwise.
struct Search {
    float rest; // of the target, past the blocks seen so far
    uint rank;
    float rest_at_rank;
};

inline Search begin_search(float target) {
    const Search search = {target, 0xffffffffu, 0.0f};
    return search;
}

// Offers a block of items, two adjacent ones from each thread.
inline void offer(thread Search &search, int index, float2 mass, threadgroup SettleShared &shared,
                  Place at) {
    const float before = simd_prefix_exclusive_sum(mass.x + mass.y);
    if (at.lane == 31)
        shared.sums[at.simd] = before + (mass.x + mass.y);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const float sum = at.lane < uint(WAVE_ROWS) ? shared.sums[at.lane] : 0.0f;
    float rest = search.rest - (simd_sum(at.lane < at.simd ? sum : 0.0f) + before);
    search.rest -= simd_sum(sum);
    for (int item = 0; item < 2; ++item) {
        const float own = item ? mass.y : mass.x;
        const uint place = 2 * uint(index + item);
        const uint rank = own > rest ? place : ~place;
        if (own > 0.0f && rank <= search.rank) {
            search.rank = rank;
            search.rest_at_rank = own > rest ? rest : INFINITY;
        }
        rest -= own;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline Pick end_search(Search search, threadgroup SettleShared &shared, Place at) {
    const uint least = simd_min(search.rank);
    const float rest = simd_max(search.rank == least ? search.rest_at_rank : 0.0f);
    if (at.lane == 0) {
        shared.ranks[at.simd] = least;
        shared.rests[at.simd] = rest;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint part = at.lane % uint(WAVE_ROWS);
    const uint rank = simd_min(shared.ranks[part]);
    const Pick pick = {int((rank & 1u ? ~rank : rank) / 2),
                       simd_max(shared.ranks[part] == rank ? shared.rests[part] : 0.0f)};
    return pick;
}

// Draws a segment by running sum, and then a token inside it.
inline int draw(constant AcceptParams &p, Source source, const threadgroup Judgement &row, float u,
                threadgroup SettleShared &shared, Place at) {
    Search search = begin_search(u < 1.0f ? u * row.total : INFINITY);
    for (int block = 0; block < p.segments; block += SEGMENT) {
        const int index = block + 2 * int(at.index);
        const float2 mass(index < p.segments ? segment_mass(p, source, row, index) : 0.0f,
                          index + 1 < p.segments ? segment_mass(p, source, row, index + 1) : 0.0f);
        offer(search, index, mass, shared, at);
    }
    const Pick segment = end_search(search, shared, at);

    const float top = key_score(source.summaries[segment.index].x);
    const float scale = max(weight_of(top, row.best, source.sharpness), 1.17549435e-38f);
    const int token = segment.index * SEGMENT + 2 * int(at.index), last = p.vocabulary - 1;
    const float even = token_mass(p, source, row, min(token, last), top, scale);
    const float odd = token_mass(p, source, row, min(token + 1, last), top, scale);
    search = begin_search(segment.rest / scale);
    offer(search, token, float2(token <= last ? even : 0.0f, token < last ? odd : 0.0f), shared,
          at);
    return end_search(search, shared, at).index;
}

// Needs 32 * WAVE_ROWS = SEGMENT / 2 threads.
KERNEL void accept_settle(constant AcceptParams &p, const device uchar *logits,
                          const device int *drafted, const device int *candidates,
                          const device uchar *probabilities, const device uchar *temperature,
                          const device uchar *uniforms, const device int *rows,
                          const device uint4 *summaries, const device int2 *progress,
                          device int2 *progress_out, device int *keep, device int *tokens,
                          device int *anchors, threadgroup SettleShared &shared, Place at) {
    const int lane = int(at.group.x), column = int(at.index);
    const int row = p.first_row + min(int(at.simd), p.wave_rows - 1);

    // All that does not depend on another load is asked for first, so that the waits overlap.
    int2 outcome = progress_of(p, progress, lane);
    const int own_draft = row < p.drafts ? draft_at(p, drafted, lane, row) : -1;
    const int column_draft = column < p.drafts ? draft_at(p, drafted, lane, column) : -1;
    int candidate = -1;
    float probability = 0.0f, u = 0.0f, last_u = 0.0f;
    if (p.uniforms.present) {
        const long first = lane * p.uniforms.stride[0], step = p.uniforms.stride[1];
        candidate = candidate_at(p, candidates, lane, row, int(at.lane));
        u = load_unit(uniforms, p.uniforms.dtype, first + row * step);
        last_u = load_unit(uniforms, p.uniforms.dtype, first + p.drafts * step);
        if (row < p.drafts && int(at.lane) < p.width)
            probability =
                load_unit(probabilities, p.probabilities.dtype,
                          lane * p.probabilities.stride[0] + row * p.probabilities.stride[1] +
                              int(at.lane) * p.probabilities.stride[2]);
    }
    const float sharpness = lane_sharpness(p, temperature, lane);
    const int tried = drafts_tried(p, drafted, rows, lane, at);
    const int count = outcome.x ? 0 : min(p.wave_rows, tried + 1 - p.first_row);

    if (int(at.simd) < count) {
        const Source source = {logits, summaries + summary_row(p, lane, row),
                               lane * p.logits.stride[0] + row * p.logits.stride[1], sharpness};
        const uint2 first = row_best(source.summaries, p.segments, at);
        const float best = key_score(first.x);
        const int token = row < tried ? own_draft : -1;
        threadgroup Judgement &judgement = shared.rows[at.simd];
        if (at.lane == 0) {
            judgement.token = isfinite(best) ? int(first.y) : -1;
            judgement.accepted = isfinite(best) && int(first.y) == token ? 1 : 0;
            judgement.best = best;
        }
        if (sharpness > 0.0f && isfinite(best))
            judge_sampled(p, source, best, token, u, row < tried ? candidate : -1, probability,
                          judgement, at);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const bool stops = int(at.lane) < count && !shared.rows[at.lane].accepted;
    const int stop = simd_min(stops ? int(at.lane) : int(WAVE_ROWS));
    if (stop < WAVE_ROWS) {
        const int last = p.first_row + stop;
        const Source source = {logits, summaries + summary_row(p, lane, last),
                               lane * p.logits.stride[0] + last * p.logits.stride[1], sharpness};
        outcome = int2(last + 1, shared.rows[stop].token);
        if (sharpness > 0.0f && outcome.y >= 0)
            outcome.y = draw(p, source, shared.rows[stop], last_u, shared, at);
    }

    if (!p.keep.present) {
        if (column == 0)
            progress_out[lane] = outcome;
        return;
    }
    if (column <= p.drafts)
        tokens[lane * p.tokens.stride[0] + column * p.tokens.stride[1]] =
            column + 1 < outcome.x ? column_draft : (column + 1 == outcome.x ? outcome.y : -1);
    if (column == 0) {
        keep[lane * p.keep.stride[0]] = outcome.x;
        anchors[lane * p.anchors.stride[0]] = outcome.y;
    }
}

// One row of logits under a lane's settings. It is summarised in segments, so that the filters and
// the draw read only some of them again.
#pragma once

#include "settings.h"
#include "survivors.h"

struct Summary {
    float best;
    float others; // the weights, relative to `best`, of its tokens that are not listed
};

// The working memory of a thread that takes whole lanes.
struct RowMemory {
    Summary *summaries;
    Survivors survivors;

    RowMemory(const SampleParams &p, Arena &arena)
        : summaries(arena.take<Summary>(p.segments)),
          survivors(arena, p.top_k.present || p.top_p.present ? p.vocabulary : 0) {}
};

// Distinct tokens whose masses are kept apart, so that accept's residual needs no cancellation.
struct Listed {
    int count = 0;
    const int32_t *tokens = nullptr;
    double *masses = nullptr; // in the distribution to draw from, relative to the row's best
};

// Tokens that are penalised whatever their counts.
struct Seen {
    int count = 0;
    const int32_t *tokens = nullptr;
};

template <typename T>
class Row {
  public:
    Row(const SampleParams &p, const Settings &settings, const T *logits, const RowMemory &memory,
        Listed listed = {}, Seen seen = {})
        : p(p), settings(settings), logits(logits), summaries(memory.summaries),
          survivors(memory.survivors), listed(listed), seen(seen) {}

    // Reads and filters the row. Returns whether its best logit is finite.
    bool scan(int threads) {
        const bool filtered = settings.filtered();
        const bool weighed = filtered ? needs_whole_mass() : settings.sharpness > 0.f;
        // The parts leave their own bests, so that this thread reads few lines that others wrote.
        const int64_t step = max(SEGMENTS_PER_PART, ceil_div(p.segments, MOST_PARTS));
        const int64_t parts = ceil_div(p.segments, step);
        float bests[MOST_PARTS];
        parallel(threads, parts, [&](int64_t part, int) {
            const int64_t end = min<int64_t>((part + 1) * step, p.segments);
            float top = -INF;
            for (int64_t segment = part * step; segment < end; ++segment) {
                summarise(segment, weighed);
                top = max(summaries[segment].best, top);
            }
            bests[part] = top;
        });
        for (int64_t part = 0; part < parts; ++part) {
            best_from = bests[part] > best ? part * step : best_from;
            best = max(bests[part], best);
        }
        if (filtered && is_finite(best))
            filter();
        return is_finite(best);
    }

    int32_t first_best() const {
        int64_t segment = best_from;
        while (summaries[segment].best != best)
            ++segment;
        int32_t first = -1; // stays so only if another thread has changed the logits since the scan
        read(segment, [&](const auto *x, int64_t length) {
            for (int64_t at = 0; at < length && first < 0; at += LANES) {
                if (const uint32_t found = mask_bits(load_logits(x + at, length - at) == best))
                    first = int32_t(segment * SEGMENT + at + __builtin_ctz(found));
            }
        });
        return first;
    }

    // Relative to the row's best, like all masses here.
    float weight(int32_t token) const {
        F32 x = splat(to_float(logits[token]));
        bool penalised = settings.counts && settings.counts[token * p.counts.stride[1]] > 0;
        for (int i = 0; settings.counts && i < seen.count; ++i)
            penalised |= seen.tokens[i] == token;
        x = penalised ? settings.penalise(x) : x;
        return cut.keeps(x, splat(token))[0] ? weight_of(x[0], best, settings.sharpness) : 0.f;
    }

    double unlisted_mass() const {
        double sum = 0;
        for (int64_t segment = 0; segment < p.segments; ++segment)
            sum += other_mass(segment);
        return sum;
    }

    // Sets the listed tokens' masses to their weights, and returns their sum.
    double weigh_listed() const {
        double sum = 0;
        for (int i = 0; i < listed.count; ++i)
            sum += listed.masses[i] = weight(listed.tokens[i]);
        return sum;
    }

    // Draws a segment by running sum, and then a token inside it.
    int32_t draw(double total, float uniform) const {
        double target = share_of(total, uniform);
        const int64_t segment = draw_index(p.segments, target, [&](int64_t index) {
            double mass = other_mass(index);
            for (int i = 0; i < listed.count; ++i)
                mass += listed.tokens[i] / SEGMENT == index ? listed.masses[i] : 0;
            return mass;
        });

        float weights[SEGMENT];
        read(segment, [&](const auto *x, int64_t) { weigh_segment(segment, x, weights); });
        const double scale = max(scale_of(segment), 0x1p-126f);
        for (int i = 0; i < listed.count; ++i) {
            if (listed.tokens[i] / SEGMENT == segment)
                weights[listed.tokens[i] % SEGMENT] = float(listed.masses[i] / scale);
        }
        target /= scale;
        const auto mass_of = [&](int64_t index) { return weights[index]; };
        return int32_t(segment * SEGMENT + draw_index(length_of(segment), target, mass_of));
    }

  private:
    static constexpr int64_t SEGMENTS_PER_PART = 16, MOST_PARTS = 64;

    int64_t length_of(int64_t segment) const {
        return min<int64_t>(p.vocabulary - segment * SEGMENT, SEGMENT);
    }
    float scale_of(int64_t segment) const {
        return weight_of(summaries[segment].best, best, settings.sharpness);
    }
    double other_mass(int64_t segment) const {
        const float others = summaries[segment].others;
        return others > 0.f ? double(others) * scale_of(segment) : 0;
    }

    // Calls body(logits, length) with a segment's logits after any penalties.
    template <typename Body>
    void read(int64_t segment, const Body &body) const {
        const int64_t first = segment * SEGMENT, length = length_of(segment);
        if (!settings.counts)
            return body(logits + first, length);
        float penalised[SEGMENT];
        penalise(first, length, penalised);
        body(static_cast<const float *>(penalised), length);
    }

    MRT_NOINLINE void penalise(int64_t first, int64_t length, float *penalised) const {
        const int64_t step = p.counts.stride[1];
        for (int64_t at = 0; at < length; at += LANES) {
            const F32 x = load(logits + first + at, length - at);
            const I32 counted = load(settings.counts + (first + at) * step, length - at, step) > 0;
            store(penalised + at,
                  mask_bits(counted) ? select(counted, settings.penalise(x), x) : x);
        }
        for (int i = 0; i < seen.count; ++i) {
            const int64_t token = seen.tokens[i];
            if (token >= first && token < first + length)
                penalised[token - first] = settings.penalise(splat(to_float(logits[token])))[0];
        }
    }

    // Fills in a segment's weights, relative to its best, and returns their sum. Those of listed
    // tokens, and of those that the filters have removed, are 0.
    template <typename U>
    float weigh_segment(int64_t segment, const U *x, float *weights) const {
        const int64_t length = length_of(segment);
        const float whole = weigh(x, length, summaries[segment].best, settings.sharpness, weights);
        bool changed = cut.logit > -INF;
        for (int64_t at = 0; changed && at < length; at += LANES) {
            const I32 tokens = lane_index() + int32_t(segment * SEGMENT + at);
            const I32 kept = cut.keeps(load_logits(x + at, length - at), tokens);
            store(weights + at, F32(I32(load(weights + at)) & kept));
        }
        for (int i = 0; i < listed.count; ++i) {
            if (const uint64_t at = listed.tokens[i] - segment * SEGMENT; at < SEGMENT) {
                weights[at] = 0.f;
                changed = true;
            }
        }
        F32 sum = {};
        for (int64_t at = 0; changed && at < length; at += LANES)
            sum += load(weights + at);
        return changed ? reduce_sum(sum) : whole;
    }

    void summarise(int64_t segment, bool weighed) {
        read(segment, [&](const auto *x, int64_t length) {
            Summary &summary = summaries[segment];
            float weights[SEGMENT];
            summary.best = best_of(x, length);
            summary.others =
                weighed && summary.best > -INF ? weigh_segment(segment, x, weights) : 0;
        });
    }

    bool needs_whole_mass() const { return settings.top_k == 0 && settings.top_p < 1.f; }

    float logit_at_weight(float share) const {
        return min(best + log(splat(share))[0] * LOG2_E / settings.sharpness, best);
    }

    // Gathers the tokens that `least` keeps, or at most the top k of them, and raises it to suit.
    void collect(Cut &least) {
        const int64_t k = settings.top_k;
        for (int64_t segment = 0; segment < p.segments; ++segment) {
            if (summaries[segment].best >= least.logit)
                read(segment, [&](const auto *x, int64_t length) {
                    survivors.collect(x, segment * SEGMENT, length, least);
                });
            if (k > 0 && survivors.count > (segment + 1 < p.segments ? 2 * k : k))
                least = survivors.keep_count(settings.top_k);
        }
    }

    void filter() {
        const float likely = logit_at_weight(settings.min_p);
        const double total = needs_whole_mass() ? unlisted_mass() + weigh_listed() : 0;
        Cut found;
        // Tokens this light cannot make up the share that top-p drops, however many they are.
        if (needs_whole_mass())
            found.raise_to(
                max(likely, logit_at_weight((1 - settings.top_p) * total / p.vocabulary)));
        if (settings.top_k > 0 || settings.top_p < 1.f)
            collect(found);
        if (settings.top_p < 1.f && survivors.count > 0)
            found = survivors.keep_mass(settings.top_p, total, best, settings.sharpness);
        cut = found;
        cut.raise_to(likely);
        for (int64_t segment = 0; segment < p.segments; ++segment) {
            summaries[segment].others = 0.f;
            if (summaries[segment].best >= cut.logit)
                summarise(segment, true);
        }
    }

    const SampleParams &p;
    const Settings &settings;
    const T *logits;
    Summary *summaries;
    Survivors survivors;
    const Listed listed;
    const Seen seen;
    Cut cut;
    float best = -INF;
    int64_t best_from = 0; // no earlier segment holds the best
};

// Calls body(lane, threads, memory) for each lane, where `threads` may share one of its rows.
// Threads take whole lanes only when each gets several, since lanes may take unequal times.
template <typename Body>
mrt_status for_each_lane(Cpu cpu, const SampleParams &p, const Body &body) {
    const double row_ns = 100 + p.vocabulary * (p.uniforms.present ? 0.3 : 0.06);
    const int row_threads = cpu.threads_for(row_ns),
              all_threads = cpu.threads_for(row_ns * p.lanes);
    const bool by_lane = row_threads == 1 || p.lanes >= 8 * all_threads;
    const int lane_threads = by_lane ? all_threads : 1;
    Arena sizes;
    (void)RowMemory(p, sizes);
    const Workspace workspace(0, lane_threads, sizes.size());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    parallel(lane_threads, p.lanes, [&](int64_t lane, int thread) {
        Arena arena(workspace.of(thread));
        body(lane, by_lane ? 1 : row_threads, RowMemory(p, arena));
    });
    return MRT_OK;
}

// accept. A lane's rows are read in order, and none after the first that does not accept.
#include "cpu/kernel.h"

#include "sampling.h"
#include "speculation/params.h"

namespace {

constexpr int64_t SEGMENTS_PER_PART = 16, MOST_PARTS = 64;

struct Summary {
    float best;
    float others; // the weights, relative to `best`, of its tokens other than the row's candidates
};

// A row's distinct candidates. The segments leave them out, so the residual needs no cancellation.
struct Shortlist {
    int count = 0;
    int32_t tokens[MAX_CANDIDATES];
    double q[MAX_CANDIDATES];
    double masses[MAX_CANDIDATES]; // in the distribution to draw from, relative to the row's best

    int find(int32_t token) const {
        int index = 0;
        while (index < count && tokens[index] != token)
            ++index;
        return index;
    }
};

struct Inputs {
    const void *logits;
    const int32_t *drafted, *candidates;
    const void *probabilities, *temperature, *uniforms;
    const int32_t *rows;
};

// Past the end of a segment there is only -inf.
template <typename T>
MRT_INLINE F32 load_logits(const T *at, int64_t count) {
    return select(first_lanes(count), load(at, count), splat(-INF));
}

constexpr int CHAINS = 4, STEP = CHAINS * LANES;
constexpr size_t FETCH_AHEAD = 2048; // bytes

template <typename T>
MRT_INLINE void load_step(const T *at, F32 (&x)[CHAINS]) {
    MRT_UNROLL
    for (int chain = 0; chain < CHAINS; ++chain)
        x[chain] = load(at + chain * LANES);
}

// The same values in any order. Splitting bfloat16 into even and odd ones needs no shuffle.
template <typename T>
MRT_INLINE void load_unordered(const T *at, F32 (&x)[CHAINS]) {
    load_step(at, x);
}
MRT_INLINE void load_unordered(const Bfloat *at, F32 (&x)[CHAINS]) {
    MRT_UNROLL
    for (int chain = 0; chain < CHAINS; chain += 2) {
        const U32 pairs = load_bits<U32>(at + chain * LANES);
        x[chain] = F32(pairs << 16);
        x[chain + 1] = F32(pairs & 0xffff0000u);
    }
}

template <typename T>
float best_of(const T *logits, int64_t length) {
    F32 best[CHAINS] = {splat(-INF), splat(-INF), splat(-INF), splat(-INF)}, x[CHAINS];
    int64_t at = 0;
    for (; at + STEP <= length; at += STEP) {
        for (size_t line = 0; line < sizeof(T[STEP]); line += 64)
            prefetch(uintptr_t(logits + at) + FETCH_AHEAD + line);
        load_unordered(logits + at, x);
        MRT_UNROLL
        for (int chain = 0; chain < CHAINS; ++chain)
            best[chain] = max(x[chain], best[chain]);
    }
    for (; at < length; at += LANES)
        best[0] = max(load_logits(logits + at, length - at), best[0]);
    return reduce_max(max(max(best[0], best[1]), max(best[2], best[3])));
}

// Fills whole vectors with the weights of `length` logits, and returns their sum.
template <typename T>
float weigh(const T *logits, int64_t length, float best, float sharpness, float *weights) {
    F32 sum = {}, x[CHAINS];
    int64_t at = 0;
    for (; at + STEP <= length; at += STEP) {
        // The next segment arrives while this one's exponentials are computed.
        for (size_t line = 0; line < sizeof(T[STEP]); line += 64)
            __builtin_prefetch((const void *)(uintptr_t(logits + at) + sizeof(T[SEGMENT]) + line));
        load_step(logits + at, x);
        to_weights(x, best, sharpness);
        MRT_UNROLL
        for (int chain = 0; chain < CHAINS; ++chain)
            store(weights + at + chain * LANES, x[chain]);
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    for (; at < length; at += LANES) {
        x[0] = weights_of(load_logits(logits + at, length - at), best, sharpness);
        store(weights + at, x[0]);
        sum += x[0];
    }
    return reduce_sum(sum);
}

template <typename T>
class Row {
  public:
    Row(const AcceptParams &p, const T *logits, float sharpness, Summary *summaries)
        : p(p), logits(logits), sharpness(sharpness), summaries(summaries) {}

    Shortlist shortlist;

    // Reads the row. Returns whether its best logit is finite.
    bool scan(int threads) {
        // The parts leave their own bests, so that this thread reads few lines that others wrote.
        const int64_t step = max(SEGMENTS_PER_PART, ceil_div(p.segments, MOST_PARTS));
        const int64_t parts = ceil_div(p.segments, step);
        float bests[MOST_PARTS];
        parallel(threads, parts, [&](int64_t part, int) {
            const int64_t end = min<int64_t>((part + 1) * step, p.segments);
            float top = -INF;
            for (int64_t segment = part * step; segment < end; ++segment) {
                summarise(segment);
                top = max(summaries[segment].best, top);
            }
            bests[part] = top;
        });
        for (int64_t part = 0; part < parts; ++part) {
            best_from = bests[part] > best ? part * step : best_from;
            best = max(bests[part], best);
        }
        return is_finite(best);
    }

    int32_t first_best() const {
        int64_t segment = best_from;
        while (summaries[segment].best != best)
            ++segment;
        for (int64_t at = segment * SEGMENT; at < p.vocabulary; at += LANES) {
            if (const uint32_t found =
                    mask_bits(load_logits(logits + at, p.vocabulary - at) == best))
                return int32_t(at + __builtin_ctz(found));
        }
        return -1; // only if another thread has changed the logits since the scan
    }

    // Rejection sampling: whether the draft stands. Otherwise it leaves the masses for `draw`.
    bool accepts(int32_t token, float uniform) {
        double others = 0, listed = 0, residual = 0;
        for (int64_t segment = 0; segment < p.segments; ++segment)
            others += other_mass(segment);
        for (int i = 0; i < shortlist.count; ++i)
            listed += shortlist.masses[i] = weight(shortlist.tokens[i]);
        total = others + listed;
        if (token < 0)
            return false;
        const int place = shortlist.find(token);
        if ((place < shortlist.count ? uniform * shortlist.q[place] * total : 0) < weight(token))
            return true;

        double excess[MAX_CANDIDATES];
        for (int i = 0; i < shortlist.count; ++i)
            residual += excess[i] = max(shortlist.masses[i] - shortlist.q[i] * total, 0.0);
        if (others + residual > 0) {
            for (int i = 0; i < shortlist.count; ++i)
                shortlist.masses[i] = excess[i];
            total = others + residual;
        }
        return false;
    }

    // Draws a segment by running sum, and then a token inside it.
    int32_t draw(float uniform) const {
        double target = share_of(total, uniform);
        const int64_t segment = draw_index(p.segments, target, [&](int64_t index) {
            double mass = other_mass(index);
            for (int i = 0; i < shortlist.count; ++i)
                mass += shortlist.tokens[i] / SEGMENT == index ? shortlist.masses[i] : 0;
            return mass;
        });

        float weights[SEGMENT];
        weigh_segment(segment, weights);
        const double scale = max(weight_of(summaries[segment].best, best, sharpness), 0x1p-126f);
        for (int i = 0; i < shortlist.count; ++i) {
            if (shortlist.tokens[i] / SEGMENT == segment)
                weights[shortlist.tokens[i] % SEGMENT] = float(shortlist.masses[i] / scale);
        }
        target /= scale;
        const auto mass_of = [&](int64_t index) { return weights[index]; };
        return int32_t(segment * SEGMENT + draw_index(length_of(segment), target, mass_of));
    }

  private:
    int64_t length_of(int64_t segment) const {
        return min<int64_t>(p.vocabulary - segment * SEGMENT, SEGMENT);
    }
    float weight(int32_t token) const {
        return weight_of(to_float(logits[token]), best, sharpness);
    }
    double other_mass(int64_t segment) const {
        return double(summaries[segment].others) *
               weight_of(summaries[segment].best, best, sharpness);
    }

    float weigh_segment(int64_t segment, float *weights) const {
        return weigh(logits + segment * SEGMENT, length_of(segment), summaries[segment].best,
                     sharpness, weights);
    }

    void summarise(int64_t segment) {
        Summary &summary = summaries[segment];
        summary.best = best_of(logits + segment * SEGMENT, length_of(segment));
        summary.others = 0.f;
        if (sharpness == 0.f || summary.best == -INF) // top-k and top-p mask most segments whole
            return;
        float weights[SEGMENT];
        summary.others = weigh_segment(segment, weights);
        bool listed = false;
        for (int i = 0; i < shortlist.count; ++i) {
            if (shortlist.tokens[i] / SEGMENT == segment) {
                weights[shortlist.tokens[i] % SEGMENT] = 0.f;
                listed = true;
            }
        }
        if (listed) {
            F32 sum = {};
            for (int64_t at = 0; at < length_of(segment); at += LANES)
                sum += load(weights + at);
            summary.others = reduce_sum(sum);
        }
    }

    const AcceptParams &p;
    const T *logits;
    const float sharpness;
    Summary *summaries;
    float best = -INF;
    int64_t best_from = 0; // no earlier segment holds the best
    double total = 0;
};

// A token that is listed twice gets both shares.
void read_shortlist(const AcceptParams &p, const Inputs &in, int64_t lane, int row,
                    Shortlist &shortlist) {
    const int64_t *stride = p.candidates.stride;
    for (int which = 0; which < p.width; ++which) {
        const int32_t token = in.candidates[lane * stride[0] + row * stride[1] + which * stride[2]];
        if (token < 0 || token >= p.vocabulary)
            continue;
        const int place = shortlist.find(token);
        if (place == shortlist.count) {
            shortlist.tokens[shortlist.count] = token;
            shortlist.q[shortlist.count++] = 0;
        }
        shortlist.q[place] += load_unit(in.probabilities, p.probabilities, lane, row, which);
    }
}

// Writes a lane's new tokens, and returns how many there are.
template <typename T>
int settle(const AcceptParams &p, const Inputs &in, int64_t lane, int threads, Summary *summaries,
           int32_t *emitted) {
    const float sharpness = sharpness_of(in.temperature, p.temperature, p.uniforms, lane);
    const int64_t all = p.drafts + 1;
    const int64_t rows = p.rows.present ? clamp(in.rows[lane * p.rows.stride[0]], 1, all) : all;
    for (int index = 0;; ++index) {
        const int64_t where = lane * p.drafted.stride[0] + index * p.drafted.stride[1];
        const int32_t given = index + 1 < rows ? in.drafted[where] : -1;
        const int32_t token = given < p.vocabulary ? max(given, -1) : -1;
        const int64_t start = lane * p.logits.stride[0] + index * p.logits.stride[1];
        Row<T> row(p, static_cast<const T *>(in.logits) + (p.vocabulary ? start : 0), sharpness,
                   summaries);
        if (sharpness > 0.f && token >= 0)
            read_shortlist(p, in, lane, index, row.shortlist);

        bool accepted = false;
        if (!row.scan(threads)) {
            emitted[index] = -1;
        } else if (sharpness == 0.f) {
            emitted[index] = row.first_best();
            accepted = token >= 0 && emitted[index] == token;
        } else {
            accepted = row.accepts(token, load_unit(in.uniforms, p.uniforms, lane, index));
            emitted[index] =
                accepted ? token : row.draw(load_unit(in.uniforms, p.uniforms, lane, p.drafts));
        }
        if (!accepted)
            return index + 1;
    }
}

mrt_status run(Cpu cpu, const AcceptParams &p, const void *logits, const int32_t *drafted,
               const int32_t *candidates, const void *probabilities, const void *temperature,
               const void *uniforms, const int32_t *rows, int32_t *keep, int32_t *tokens,
               int32_t *anchors) {
    const Inputs in = {logits, drafted, candidates, probabilities, temperature, uniforms, rows};
    const double row_ns = 100 + p.vocabulary * (p.uniforms.present ? 0.3 : 0.06);
    // Lanes end at different rows, so threads take whole lanes only when each gets several.
    const int row_threads = cpu.threads_for(row_ns),
              all_threads = cpu.threads_for(row_ns * p.lanes);
    const bool by_lane = row_threads == 1 || p.lanes >= 8 * all_threads;
    const int lane_threads = by_lane ? all_threads : 1;
    const Workspace workspace(0, lane_threads, p.segments * sizeof(Summary));
    if (!workspace)
        return MRT_ERROR_ALLOCATION;

    parallel(lane_threads, p.lanes, [&](int64_t lane, int thread) {
        int32_t emitted[MAX_ROWS];
        Summary *summaries = static_cast<Summary *>(workspace.of(thread));
        const int count = with_dtype(p.logits.dtype, [&](auto type) {
            return settle<decltype(type)>(p, in, lane, by_lane ? 1 : row_threads, summaries,
                                          emitted);
        });
        for (int index = 0; index <= p.drafts; ++index)
            tokens[lane * p.tokens.stride[0] + index * p.tokens.stride[1]] =
                index < count ? emitted[index] : -1;
        keep[lane * p.keep.stride[0]] = count;
        anchors[lane * p.anchors.stride[0]] = emitted[count - 1];
    });
    return MRT_OK;
}

} // namespace

MRT_KERNEL(accept, run)

// dflash2_select: the top-k of every row, then a walk along each lane. Unlike a GPU, the CPU scores
// only the edges that leave the token that it chose.
#include "cpu/kernels/sampling/settings.h"
#include "cpu/kernels/topk/select.h"
#include "speculation/params.h"

struct Arrays {
    const void *hidden, *predecessor, *successor;
    const int32_t *anchors;
    const void *temperature, *uniforms;
    int32_t *tokens, *candidates;
    float *probabilities, *confidence;
};

int64_t offset_of(const Operand &layout, int64_t lane, int64_t position, int64_t which = 0) {
    return lane * layout.stride[0] + position * layout.stride[1] + which * layout.stride[2];
}

// The predecessor's row times the hidden state, padded with zeros to whole vectors.
void fill_context(const SelectorParams &p, const Arrays &a, int64_t lane, int position,
                  int32_t previous, float *context) {
    const Operand &h = p.hidden, &book = p.predecessor;
    for (int64_t at = 0; at < p.rank; at += LANES) {
        const int64_t left = p.rank - at, row = previous * book.stride[0] + at * book.stride[1];
        store(context + at,
              load_any(a.predecessor, book.dtype, row, left, book.stride[1]) *
                  load_any(a.hidden, h.dtype, offset_of(h, lane, position, at), left, h.stride[2]));
    }
}

// Four rows at a time, so that their cache misses overlap.
template <typename T>
void find_edges(const SelectorParams &p, const T *successor, const float *context,
                const int32_t *candidates, float *edges) {
    constexpr int TILE = 4;
    const int64_t step = p.successor.stride[1];
    for (int first = 0; first < p.width && p.rank > 0; first += TILE) {
        const T *rows[TILE];
        F32 sums[TILE] = {};
        for (int i = 0; i < TILE; ++i)
            rows[i] = successor + max(candidates[first + i], 0) * p.successor.stride[0];
        for (int64_t at = 0; at < p.rank; at += LANES) {
            const F32 gate = load(context + at);
            MRT_UNROLL
            for (int i = 0; i < TILE; ++i)
                sums[i] = mul_add(gate, load(rows[i] + at * step, p.rank - at, step), sums[i]);
        }
        for (int i = 0; i < TILE; ++i)
            edges[first + i] = reduce_sum(sums[i]);
    }
}

// Returns the sum of the weights.
float weigh(const float *scores, int width, float best, float sharpness, float *weights) {
    F32 sum = {};
    for (int at = 0; at < width; at += LANES) {
        const F32 shares = weights_of(load(scores + at), best, sharpness);
        store(weights + at, shares);
        sum += shares;
    }
    return reduce_sum(sum);
}

// Chooses at one position, where `probabilities` still holds the candidates' logits. Returns the
// token, or -1.
int32_t step(const SelectorParams &p, const Arrays &a, int64_t lane, int position, int32_t previous,
             float sharpness) {
    int32_t candidates[MAX_CANDIDATES] = {};
    float scores[MAX_CANDIDATES], edges[MAX_CANDIDATES] = {}, q[MAX_CANDIDATES] = {};
    float best = -INF;
    if (previous >= 0) {
        float context[MAX_RANK];
        for (int i = 0; i < p.width; ++i)
            candidates[i] = a.candidates[offset_of(p.candidates, lane, position, i)];
        fill_context(p, a, lane, position, previous, context);
        with_dtype(p.successor.dtype, [&](auto type) {
            find_edges(p, static_cast<const decltype(type) *>(a.successor), context, candidates,
                       edges);
        });
        for (int i = 0; i < MAX_CANDIDATES; ++i) {
            const bool real = i < p.width && candidates[i] >= 0;
            const int64_t where = offset_of(p.probabilities, lane, position, i);
            scores[i] = real ? max(a.probabilities[where] + edges[i], -INF) : -INF;
            best = max(scores[i], best);
        }
    }

    int32_t token = -1;
    float confidence = 0.f;
    if (is_finite(best)) {
        float weights[MAX_CANDIDATES];
        int64_t chosen = 0;
        confidence = 1.f / weigh(scores, p.width, best, LOG2_E, weights);
        if (sharpness > 0.f) {
            const float total = weigh(scores, p.width, best, sharpness, weights);
            for (int i = 0; i < p.width; ++i)
                q[i] = weights[i] / total;
            double target = share_of(1, load_unit(a.uniforms, p.uniforms, lane, position));
            chosen = draw_index(p.width, target, [&](int64_t i) { return q[i]; });
        } else {
            while (scores[chosen] != best)
                ++chosen;
            q[chosen] = 1.f;
        }
        token = candidates[chosen];
    }
    for (int i = 0; i < p.width; ++i)
        a.probabilities[offset_of(p.probabilities, lane, position, i)] = q[i];
    a.confidence[offset_of(p.confidence, lane, position)] = confidence;
    return a.tokens[offset_of(p.tokens, lane, position)] = token;
}

mrt_status run(Cpu cpu, const SelectorParams &p, const void *logits, const void *hidden,
               const void *predecessor, const void *successor, const int32_t *anchors,
               const void *temperature, const void *uniforms, int32_t *tokens, int32_t *candidates,
               float *probabilities, float *confidence) {
    const int64_t rows = int64_t(p.lanes) * p.drafts;
    const Selection selection(cpu, rows, p.vocabulary, p.width);
    const Workspace workspace(selection.bytes());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    const auto row_at = [&](int64_t row) {
        const int64_t start =
            p.vocabulary ? offset_of(p.logits, row / p.drafts, row % p.drafts) : 0;
        return ScoreRow{static_cast<const char *>(logits) + start * float_size(p.logits.dtype),
                        p.vocabulary};
    };
    const auto keep = [&](int64_t row, const float *values, const int32_t *indices) {
        const int64_t lane = row / p.drafts, position = row % p.drafts;
        for (int i = 0; i < p.width; ++i) {
            candidates[offset_of(p.candidates, lane, position, i)] = indices[i];
            probabilities[offset_of(p.probabilities, lane, position, i)] = values[i];
        }
    };
    selection.run(workspace.shared(), p.logits.dtype, rows, row_at, keep);

    const Arrays arrays = {hidden,   predecessor, successor,  anchors,       temperature,
                           uniforms, tokens,      candidates, probabilities, confidence};
    const double lane_ns = p.drafts * (100 + 0.1 * p.width * p.rank);
    parallel(cpu.threads_for(p.lanes * lane_ns), p.lanes, [&](int64_t lane, int) {
        const float sharpness = sharpness_of(temperature, p.temperature, p.uniforms, lane);
        const int32_t anchor = anchors[lane * p.anchors.stride[0]];
        int32_t previous = anchor < p.vocabulary ? anchor : -1;
        for (int position = 0; position < p.drafts; ++position)
            previous = step(p, arrays, lane, position, previous, sharpness);
    });
    return MRT_OK;
}

// logprobs: a log-softmax, summed in segments so that its bits do not depend on the threads.
// Top-k has already put the best logits and their tokens where the results go.
#include "segment.h"

constexpr int64_t SEGMENTS_PER_PART = 8;

struct Mass {
    float best, sum; // the sum is relative to the weight of the best
};

mrt_status run(Cpu cpu, const LogprobsParams &p, const void *logits, const int32_t *tokens,
               float *logprob, float *top_logprobs, int32_t *top_tokens) {
    const int64_t rows = p.lanes * p.rows, parts = ceil_div(p.segments, SEGMENTS_PER_PART);
    const Workspace workspace(rows * p.segments * sizeof(Mass));
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    const auto masses_of = [&](int64_t row) {
        return static_cast<Mass *>(workspace.shared()) + row * p.segments;
    };
    const auto start = [&](const Operand &array, int64_t row) {
        return row / p.rows * array.stride[0] + row % p.rows * array.stride[1];
    };

    parallel(cpu.threads_for(0.3 * rows * p.vocabulary), rows * parts, [&](int64_t task, int) {
        const int64_t row = task / parts, first = task % parts * SEGMENTS_PER_PART;
        const int64_t end = min<int64_t>(first + SEGMENTS_PER_PART, p.segments);
        with_dtype(p.logits.dtype, [&](auto type) {
            for (int64_t segment = first; segment < end; ++segment) {
                const auto *x = static_cast<const decltype(type) *>(logits) + start(p.logits, row) +
                                segment * SEGMENT;
                const int64_t length = min<int64_t>(p.vocabulary - segment * SEGMENT, SEGMENT);
                float weights[SEGMENT];
                const float best = best_of(x, length);
                masses_of(row)[segment] = {
                    best, is_finite(best) ? weigh(x, length, best, LOG2_E, weights) : 0.f};
            }
        });
    });

    parallel(cpu.threads_for(5.0 * rows * p.segments), rows, [&](int64_t row, int) {
        const Mass *masses = masses_of(row);
        float best = -INF;
        for (int64_t segment = 0; segment < p.segments; ++segment)
            best = max(masses[segment].best, best);
        double total = 0;
        for (int64_t segment = 0; segment < p.segments; ++segment)
            total += double(masses[segment].sum) * weight_of(masses[segment].best, best, LOG2_E);
        const float log_total = log(splat(float(total)))[0];

        const int32_t token = tokens[start(p.tokens, row)];
        float own = __builtin_nanf("");
        if (uint32_t(token) < uint32_t(p.vocabulary) && is_finite(best))
            own = max(load_any(logits, p.logits.dtype, start(p.logits, row) + token), -INF) - best -
                  log_total;
        logprob[start(p.logprob, row)] = own;
        for (int rank = 0; rank < p.top; ++rank) {
            float &value =
                top_logprobs[start(p.top_logprobs, row) + rank * p.top_logprobs.stride[2]];
            int32_t &ranked = top_tokens[start(p.top_tokens, row) + rank * p.top_tokens.stride[2]];
            const bool listed = is_finite(best) && is_finite(value);
            value = listed ? value - best - log_total : -INF;
            ranked = listed ? ranked : -1;
        }
    });
    return MRT_OK;
}

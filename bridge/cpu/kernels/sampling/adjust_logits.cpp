// adjust_logits: penalties, bias and token mask, elementwise, in parts of rows.
#include "settings.h"

constexpr int64_t PART = 4 * SEGMENT;

// The lanes whose bits are set, for the vector of tokens from `token` on.
MRT_INLINE I32 bits_at(const int32_t *words, int64_t stride, int64_t token) {
    return (splat(words[token / 32 * stride] >> token % 32) & (splat(1) << lane_index())) != 0;
}

mrt_status run(Cpu cpu, const AdjustParams &params, const void *logits, const int32_t *drafts,
               const int32_t *counts, const int32_t *seen, const void *repetition_penalty,
               const void *presence_penalty, const void *frequency_penalty, const void *bias,
               const int32_t *allowed, float *adjusted) {
    const int64_t parts = ceil_div(params.vocabulary, PART), rows = params.lanes * params.rows;
    parallel(
        cpu.threads_for(0.25 * rows * params.vocabulary), rows * parts, [&](int64_t task, int) {
            const AdjustParams p = params; // a copy, which the compiler knows that no store changes
            const int64_t lane = task / parts / p.rows, row = task / parts % p.rows;
            const int64_t first = task % parts * PART,
                          end = min<int64_t>(first + PART, p.vocabulary);
            const float repetition =
                load_repetition(repetition_penalty, p.repetition_penalty, lane);
            const float presence = load_penalty(presence_penalty, p.presence_penalty, lane);
            const float frequency = load_penalty(frequency_penalty, p.frequency_penalty, lane);
            const bool penalised = repetition != 1.f || presence != 0.f || frequency != 0.f;

            // Few parts hold any of the drafts that this row counts.
            const auto draft = [&](int64_t i) {
                return drafts[lane * p.drafts.stride[0] + i * p.drafts.stride[1]];
            };
            int64_t drafted = 0;
            for (int64_t i = 0; drafts && i < row && uint32_t(draft(i)) < uint32_t(p.vocabulary);
                 ++i)
                drafted = draft(i) >= first && draft(i) < end ? i + 1 : drafted;

            const auto penalise = [&](F32 &x, F32 &change, int64_t at) MRT_INLINE_LAMBDA {
                const int64_t step = p.counts.stride[1];
                F32 times = {};
                if (counts)
                    times = max(to_float(load(counts + lane * p.counts.stride[0] + at * step,
                                              end - at, step)),
                                times);
                for (int64_t i = 0; i < drafted; ++i)
                    times -= to_float(lane_index() == int32_t(draft(i) - at));
                I32 occurred = times > 0.f;
                change -= select(occurred, mul_add(times, frequency, splat(presence)), F32{});
                if (repetition == 1.f)
                    return;
                if (seen)
                    occurred |= bits_at(seen + lane * p.seen.stride[0], p.seen.stride[1], at);
                if (mask_bits(occurred))
                    x = select(occurred, repeated(x, repetition), x);
            };
            const int64_t start = lane * p.logits.stride[0] + row * p.logits.stride[1];
            const int64_t mask_start = lane * p.allowed.stride[0] + row * p.allowed.stride[1];
            float *const result =
                adjusted + lane * p.adjusted.stride[0] + row * p.adjusted.stride[1];
            for (int64_t at = first; at < end; at += LANES) {
                F32 x = load_any(logits, p.logits.dtype, start + at * p.logits.stride[2], end - at,
                                 p.logits.stride[2]);
                F32 change = {};
                if (bias)
                    change = load_any(bias, p.bias.dtype,
                                      lane * p.bias.stride[0] + at * p.bias.stride[1], end - at,
                                      p.bias.stride[1]);
                if (penalised)
                    penalise(x, change, at);
                x = select(change != 0.f, x + change, x); // adding 0 would lose the sign of -0
                if (allowed)
                    x = select(bits_at(allowed + mask_start, p.allowed.stride[2], at), x,
                               splat(-INF));
                store(result + at * p.adjusted.stride[2], x, end - at, p.adjusted.stride[2]);
            }
        });
    return MRT_OK;
}

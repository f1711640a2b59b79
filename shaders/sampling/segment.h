// One SIMD group's pass over one segment of a row of logits.
//
// It gives a summary, a uint4 of: the best logit's order key; that logit's first position; in a
// sampling lane, the bits of the summed weights, relative to that logit; and whether the row was
// copied. The sum leaves out any listed tokens, so that accept's residual needs no cancellation.
#pragma once

#include "common/order_key.h"
#include "settings.h"

// A thread holds 32 logits of a segment: 8 runs of 4, with the runs of a SIMD group side by side.
inline int position_of(int slot, Place at) {
    return (slot / 4) * 128 + int(at.lane) * 4 + slot % 4;
}

// `length` is how many logits are left in the row. Past its end there is only -inf.
template <typename T>
inline void load_segment(const device T *logits, int length, bool aligned, thread float *x,
                         Place at) {
    if (aligned && length >= SEGMENT) {
        UNROLL for (int slot = 0; slot < 32; slot += 4) {
            const float4 run = load4(logits + position_of(slot, at));
            x[slot] = run.x;
            x[slot + 1] = run.y;
            x[slot + 2] = run.z;
            x[slot + 3] = run.w;
        }
        return;
    }
    UNROLL for (int slot = 0; slot < 32; ++slot) {
        const int position = position_of(slot, at);
        const float logit = to_float(logits[min(position, length - 1)]);
        x[slot] = position < length ? logit : -INFINITY;
    }
}

// The order key of the best logit, and its first position.
inline uint2 first_best(const thread float *x, Place at) {
    float best = -INFINITY;
    UNROLL for (int slot = 0; slot < 32; ++slot) best = fmax(best, x[slot]);
    best = simd_max(best);

    uint key = order_key(best);
    int first = SEGMENT;
    if (fabs(best) >= LEAST_NORMAL) {
        UNROLL for (int slot = 31; slot >= 0; --slot) first =
            x[slot] == best ? position_of(slot, at) : first;
    } else {
        // Comparisons flush subnormals, so near zero only the bits tell which is best.
        uint own = 0;
        UNROLL for (int slot = 0; slot < 32; ++slot) {
            const uint next = order_key(x[slot]);
            first = next > own ? position_of(slot, at) : first;
            own = max(own, next);
        }
        key = simd_max(own);
        first = own == key ? first : int(SEGMENT);
    }
    return uint2(key, uint(simd_min(first)));
}

// One bit for each of this thread's slots that some thread's `position` names.
inline uint slots_at(int position, Place at) {
    uint slots = 0, pending = uint(position);
    for (uint next = simd_min(pending); next < uint(SEGMENT); next = simd_min(pending)) {
        if (next / 4 % 32 == at.lane)
            slots |= 1u << (next / 128 * 4 + next % 4);
        pending = pending == next ? uint(SEGMENT) : pending;
    }
    return slots;
}

// The summed weights of the logits, relative to `best`, but for the `skipped` slots.
inline float mass_of(const thread float *x, uint skipped, float best, float sharpness) {
    float sum = 0.0f;
    UNROLL for (int slot = 0; slot < 32; ++slot) sum +=
        (skipped >> slot) & 1u ? 0.0f : weight_of(x[slot], best, sharpness);
    return simd_sum(sum);
}

// The tokens that a thread brings to a scan, or -1.
struct Marked {
    int listed; // left out of the sums, unless the row is to be filtered
    int2 seen;  // penalised, whatever their counts
};

inline void penalise(constant SampleParams &p, Settings settings, const device int *counts,
                     int2 also, int start, thread float *x, Place at) {
    uint seen = slots_at(also.x - start, at) | slots_at(also.y - start, at);
    // Eight at a time: registers for all 32 would slow the lanes that have no penalty too.
    ROLLED for (int first = 0; first < 32; first += 8) {
        UNROLL for (int slot = 0; slot < 8; ++slot) {
            const int token = min(start + 32 * first + position_of(slot, at), p.vocabulary - 1);
            seen |= counts[token * p.counts.stride[1]] > 0 ? 1u << (first + slot) : 0u;
        }
    }
    UNROLL for (int slot = 0; slot < 32; ++slot) {
        if ((seen >> slot) & 1u)
            x[slot] = repeated(x[slot], settings.repetition) - settings.presence;
    }
}

// Summarises the loaded logits from token `start` on. The row's copy begins at `copy_start`.
inline uint4 summarise(constant SampleParams &p, Settings settings, thread float *x, int start,
                       const device int *counts, int lane, Marked marked, device float *copies,
                       long copy_start, Place at) {
    if (settings.penalised)
        penalise(p, settings, counts + lane * p.counts.stride[0], marked.seen, start, x, at);
    if (is_copied(settings)) {
        UNROLL for (int slot = 0; slot < 32; slot += 4)
            store4(copies + (copy_start + start + position_of(slot, at)),
                   float4(x[slot], x[slot + 1], x[slot + 2], x[slot + 3]));
    }
    const uint2 best = first_best(x, at);
    float sum = 0.0f;
    if (settings.sharpness > 0.0f)
        sum = mass_of(x, slots_at(settings.filtered ? -1 : marked.listed - start, at),
                      key_score(best.x), settings.sharpness);
    return uint4(best.x, uint(start) + best.y, as_type<uint>(sum), is_copied(settings) ? 1u : 0u);
}

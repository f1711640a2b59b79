// accept, first stage: one pass over the logits, in which each SIMD group summarises segments.
#include "accept_round.h"

// A thread holds 32 logits of a segment: 8 runs of 4, with the runs of a SIMD group side by side.
inline int position_of(int slot, Place at) {
    return (slot / 4) * 128 + int(at.lane) * 4 + slot % 4;
}

template <typename T>
inline void load_segment(const device T *logits, int length, bool aligned, thread float *x,
                         Place at) {
    if (aligned && length == SEGMENT) {
#pragma unroll
        for (int slot = 0; slot < 32; slot += 4) {
            const float4 run = load4(logits + position_of(slot, at));
            x[slot] = run.x;
            x[slot + 1] = run.y;
            x[slot + 2] = run.z;
            x[slot + 3] = run.w;
        }
        return;
    }
#pragma unroll
    for (int slot = 0; slot < 32; ++slot) {
        const int position = position_of(slot, at);
        const float logit = to_float(logits[min(position, length - 1)]);
        x[slot] = position < length ? logit : -INFINITY;
    }
}

// The order key of the best logit, and its first position.
inline uint2 first_best(const thread float *x, Place at) {
    float best = -INFINITY;
#pragma unroll
    for (int slot = 0; slot < 32; ++slot)
        best = fmax(best, x[slot]);
    best = simd_max(best);

    uint key = order_key(best);
    int first = SEGMENT;
    if (fabs(best) >= LEAST_NORMAL) {
#pragma unroll
        for (int slot = 31; slot >= 0; --slot)
            first = x[slot] == best ? position_of(slot, at) : first;
    } else {
        // Comparisons flush subnormals, so near zero only the bits tell which is best.
        uint own = 0;
#pragma unroll
        for (int slot = 0; slot < 32; ++slot) {
            const uint next = order_key(x[slot]);
            first = next > own ? position_of(slot, at) : first;
            own = max(own, next);
        }
        key = simd_max(own);
        first = own == key ? first : int(SEGMENT);
    }
    return uint2(key, uint(simd_min(first)));
}

// One bit for each of this thread's slots that holds a candidate. Each thread brings one position.
inline uint candidate_slots(int position, Place at) {
    uint slots = 0, pending = uint(position);
    for (uint next = simd_min(pending); next < uint(SEGMENT); next = simd_min(pending)) {
        if (next / 4 % 32 == at.lane)
            slots |= 1u << (next / 128 * 4 + next % 4);
        pending = pending == next ? uint(SEGMENT) : pending;
    }
    return slots;
}

template <typename T>
KERNEL void accept_scan(constant AcceptParams &p, const device T *logits, const device int *drafted,
                        const device int *candidates, const device uchar *temperature,
                        const device int *rows, const device int2 *progress,
                        device uint4 *summaries, Place at) {
    const int lane = int(at.group.z), row = p.first_row + int(at.group.y);
    const Fetched fetched =
        fetch_lane(p, drafted, candidates, temperature, rows, progress, lane, row, at);
    const int tried = drafts_tried(p, fetched, at);
    if (fetched.progress.x || row > tried)
        return;
    const float sharpness = sharpness_of(decode(fetched.temperature, p.temperature.dtype));
    const int candidate = row < tried && is_token(p, fetched.candidate) ? fetched.candidate : -1;
    logits += lane * p.logits.stride[0] + row * p.logits.stride[1];
    summaries += summary_row(p, lane, row);

    const int first = int(at.group.x * (at.threads / 32) + at.simd);
    for (int segment = first; segment < p.segments; segment += p.scan_stride) {
        const int start = segment * SEGMENT;
        float x[32];
        load_segment(logits + start, min(p.vocabulary - start, int(SEGMENT)), p.logits.aligned != 0,
                     x, at);
        const uint2 best = first_best(x, at);
        float sum = 0.0f;
        if (sharpness > 0.0f) {
            const float top = key_score(best.x);
            const uint skipped = candidate_slots(candidate - start, at);
#pragma unroll
            for (int slot = 0; slot < 32; ++slot)
                sum += (skipped >> slot) & 1u ? 0.0f : weight_of(x[slot], top, sharpness);
            sum = simd_sum(sum);
        }
        if (at.lane == 0)
            summaries[segment] = uint4(best.x, uint(start) + best.y, as_type<uint>(sum), 0u);
    }
}

// adjust_logits: penalties, bias and token mask, elementwise. The grid is [segments, rows, lanes].
#include "settings.h"

enum AdjustCounts { PER_THREAD = SEGMENT / ADJUST_THREADS };

// A SIMD group's threads hold the 32 words of a segment's bit mask. The host writes masks, so on a
// discrete card they cross the bus, where one whole load costs no more than a part.
inline bool has_bit(int own_word, int token) {
    return (simd_shuffle(own_word, ushort(token % SEGMENT / 32)) >> token % 32 & 1) != 0;
}

KERNEL void adjust_logits(constant AdjustParams &p, const device uchar *logits,
                          const device int *drafts, const device int *counts,
                          const device int *seen, const device uchar *repetition_penalty,
                          const device uchar *presence_penalty,
                          const device uchar *frequency_penalty, const device uchar *bias,
                          const device int *allowed, device float *adjusted, Place at) {
    const int lane = int(at.group.z), row = int(at.group.y);
    const int first = int(at.group.x * SEGMENT + at.index);
    const uint repetition_bits = fetch_setting(repetition_penalty, p.repetition_penalty, lane);
    const uint presence_bits = fetch_setting(presence_penalty, p.presence_penalty, lane);
    const uint frequency_bits = fetch_setting(frequency_penalty, p.frequency_penalty, lane);

    // Every load starts before any is used, so that a thread waits for memory once.
    const long start = lane * p.logits.stride[0] + row * p.logits.stride[1];
    const int word = int(at.group.x * (SEGMENT / 32) + at.lane);
    const bool has_word = 32 * word < p.vocabulary;
    int seen_word = 0, allowed_word = -1;
    if (has_word && p.seen.present)
        seen_word = seen[lane * p.seen.stride[0] + word * p.seen.stride[1]];
    if (has_word && p.allowed.present)
        allowed_word = allowed[lane * p.allowed.stride[0] + row * p.allowed.stride[1] +
                               word * p.allowed.stride[2]];
    uint logit_bits[PER_THREAD], bias_bits[PER_THREAD];
    int counted[PER_THREAD];
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        const int token = first + i * ADJUST_THREADS;
        const bool inside = token < p.vocabulary;
        const long count_at = lane * p.counts.stride[0] + token * p.counts.stride[1];
        const long bias_at = lane * p.bias.stride[0] + token * p.bias.stride[1];
        logit_bits[i] =
            load_bits(logits, p.logits.dtype, start + token * p.logits.stride[2], inside);
        bias_bits[i] = load_bits(bias, p.bias.dtype, bias_at, inside && p.bias.present);
        counted[i] = inside && p.counts.present ? counts[count_at] : 0;
    }
    float times[PER_THREAD];
    UNROLL for (int i = 0; i < PER_THREAD; ++i) times[i] = float(max(counted[i], 0));
    bool ended = false;
    for (int position = 0; p.drafts.present && position < row; ++position) {
        const int draft = drafts[lane * p.drafts.stride[0] + position * p.drafts.stride[1]];
        ended = ended || uint(draft) >= uint(p.vocabulary);
        UNROLL for (int i = 0; i < PER_THREAD; ++i) times[i] +=
            !ended && draft == first + i * ADJUST_THREADS ? 1.0f : 0.0f;
    }

    const float repetition =
        valid_repetition(from_bits(repetition_bits, p.repetition_penalty.dtype));
    const float presence = valid_penalty(from_bits(presence_bits, p.presence_penalty.dtype));
    const float frequency = valid_penalty(from_bits(frequency_bits, p.frequency_penalty.dtype));
    adjusted += lane * p.adjusted.stride[0] + row * p.adjusted.stride[1];
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        const int token = first + i * ADJUST_THREADS;
        const bool is_seen = has_bit(seen_word, token), is_allowed = has_bit(allowed_word, token);
        // Neutral steps are skipped, since arithmetic would flush a subnormal and lose -0's sign.
        float logit = from_bits(logit_bits[i], p.logits.dtype);
        if (repetition != 1.0f && (times[i] > 0.0f || is_seen))
            logit = repeated(logit, repetition);
        const float penalty = times[i] > 0.0f ? fma(times[i], frequency, presence) : 0.0f;
        const float change = from_bits(bias_bits[i], p.bias.dtype) - penalty;
        logit = change != 0.0f ? logit + change : logit;
        if (token < p.vocabulary)
            adjusted[token * p.adjusted.stride[2]] = is_allowed ? logit : -INFINITY;
    }
}

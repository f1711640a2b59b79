// How the ops that sample read their settings and uniforms, whatever a buffer holds.
#pragma once

#include "sampling/params.h"
#include "softmax.h"

inline float load_setting(const void *base, const Operand &layout, int64_t lane, float neutral) {
    return layout.present ? load_any(base, layout.dtype, lane * layout.stride[0]) : neutral;
}

// The factor that turns a difference of logits into a power of two, or 0 for a greedy lane.
inline float sharpness_of(const void *temperature, const Operand &layout, const Operand &uniforms,
                          int64_t lane) {
    const float value = uniforms.present ? load_setting(temperature, layout, lane, 0.f) : 0.f;
    return value >= 0x1p-126f ? LOG2_E / min(value, 1e30f) : 0.f;
}

// A uniform or a probability, held to [0, 1]. NaN counts as 0.
inline float load_unit(const void *base, const Operand &layout, int64_t lane, int64_t row,
                       int64_t column = 0) {
    const int64_t *stride = layout.stride;
    const int64_t index = lane * stride[0] + row * stride[1] + column * stride[2];
    return min(max(load_any(base, layout.dtype, index), 0.f), 1.f);
}

// A presence or frequency penalty, which is subtracted. One that makes no sense is 0.
inline float load_penalty(const void *base, const Operand &layout, int64_t lane) {
    const float penalty = load_setting(base, layout, lane, 0.f);
    return is_finite(penalty) ? penalty : 0.f;
}

// A repetition penalty, which is a factor. One that makes no sense is 1.
inline float load_repetition(const void *base, const Operand &layout, int64_t lane) {
    const float factor = load_setting(base, layout, lane, 1.f);
    return is_finite(factor) && factor >= 0x1p-126f ? factor : 1.f;
}

MRT_INLINE F32 repeated(F32 logits, float factor) {
    return select(logits > 0.f, logits / factor, logits * factor);
}

// The arrays that SampleParams describes.
struct SampleArrays {
    const void *logits, *temperature, *uniforms;
    const int32_t *top_k;
    const void *top_p, *min_p;
    const int32_t *counts;
    const void *presence_penalty, *repetition_penalty;
};

// A lane's settings. One that is absent, or makes no sense, has its neutral value.
struct Settings {
    float sharpness;
    int32_t top_k;
    float top_p, min_p, presence, repetition;
    const int32_t *counts; // the lane's, or null if it has no penalty

    Settings(const SampleParams &p, const SampleArrays &in, int64_t lane) {
        sharpness = sharpness_of(in.temperature, p.temperature, p.uniforms, lane);
        top_k = p.top_k.present ? in.top_k[lane * p.top_k.stride[0]] : 0;
        top_k = top_k < p.vocabulary ? max(top_k, 0) : 0;
        top_p = max(min(load_setting(in.top_p, p.top_p, lane, 1.f), 1.f), 0.f);
        min_p = min(max(load_setting(in.min_p, p.min_p, lane, 0.f), 0.f), 1.f);
        presence = load_penalty(in.presence_penalty, p.presence_penalty, lane);
        repetition = load_repetition(in.repetition_penalty, p.repetition_penalty, lane);
        const bool penalised = in.counts && (presence != 0.f || repetition != 1.f);
        counts = penalised ? in.counts + lane * p.counts.stride[0] : nullptr;
    }

    bool filtered() const { return sharpness > 0.f && (top_k > 0 || top_p < 1.f || min_p > 0.f); }

    F32 penalise(F32 logits) const { return repeated(logits, repetition) - presence; }
};

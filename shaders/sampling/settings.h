// How the ops that sample take their settings and uniforms, whatever a buffer holds.
#pragma once

#include "common/common.h"
#include "params.h"

#define LEAST_NORMAL 1.17549435e-38f
#define LOG2_E 1.44269504f

// The factor that turns a difference of logits into a power of two, or 0 for a greedy lane.
inline float sharpness_of(float temperature) {
    return temperature >= LEAST_NORMAL ? LOG2_E / min(temperature, 1e30f) : 0.0f;
}

// A uniform or a probability, held to [0, 1]. NaN counts as 0.
inline float to_unit(float value) {
    return value > 0.0f ? min(value, 1.0f) : 0.0f;
}

// A logit's share of a softmax, relative to that of the best, which is finite. NaN has none.
inline float weight_of(float logit, float best, float sharpness) {
    return fmax(exp2((logit - best) * sharpness), 0.0f);
}

// A lane's settings. One that is absent, or makes no sense, has its neutral value.
struct Settings {
    float sharpness;
    int top_k;
    float top_p, min_p, presence, repetition;
    bool filtered, penalised;
};

inline uint fetch_setting(const device uchar *values, constant Operand &layout, int lane) {
    return load_bits(values, layout.dtype, lane * layout.stride[0], layout.present != 0);
}

inline Settings read_settings(constant SampleParams &p, const device uchar *temperature,
                              const device int *top_k, const device uchar *top_p,
                              const device uchar *min_p, const device uchar *presence_penalty,
                              const device uchar *repetition_penalty, int lane) {
    const int k = p.top_k.present ? top_k[lane * p.top_k.stride[0]] : 0;
    const uint heat = fetch_setting(temperature, p.temperature, lane);
    const uint most = fetch_setting(top_p, p.top_p, lane);
    const uint least = fetch_setting(min_p, p.min_p, lane);
    const uint added = fetch_setting(presence_penalty, p.presence_penalty, lane);
    const uint divided = fetch_setting(repetition_penalty, p.repetition_penalty, lane);

    const float share = from_bits(most, p.top_p.dtype);
    const float presence = from_bits(added, p.presence_penalty.dtype);
    const float repetition = from_bits(divided, p.repetition_penalty.dtype);
    Settings s;
    s.sharpness = p.uniforms.present ? sharpness_of(from_bits(heat, p.temperature.dtype)) : 0.0f;
    s.top_k = k < p.vocabulary ? max(k, 0) : 0;
    s.top_p = p.top_p.present && share < 1.0f ? to_unit(share) : 1.0f;
    s.min_p = to_unit(from_bits(least, p.min_p.dtype));
    s.presence = isfinite(presence) ? presence : 0.0f;
    s.repetition = isfinite(repetition) && repetition >= LEAST_NORMAL ? repetition : 1.0f;
    s.filtered = s.sharpness > 0.0f && (s.top_k > 0 || s.top_p < 1.0f || s.min_p > 0.0f);
    s.penalised = s.presence != 0.0f || s.repetition != 1.0f;
    return s;
}

// Whether the scan leaves a float32 copy of the lane's penalised logits, for the later stages.
inline bool is_copied(Settings s) {
    return s.filtered || (s.penalised && s.sharpness > 0.0f);
}

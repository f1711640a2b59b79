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

// A presence or frequency penalty, which is subtracted. One that makes no sense is 0.
inline float valid_penalty(float penalty) {
    return isfinite(penalty) ? penalty : 0.0f;
}

// A repetition penalty, which is a factor. One that makes no sense is 1.
inline float valid_repetition(float factor) {
    return isfinite(factor) && factor >= LEAST_NORMAL ? factor : 1.0f;
}

inline float repeated(float logit, float factor) {
    return logit > 0.0f ? logit / factor : logit * factor;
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
    const uint temperature_bits = fetch_setting(temperature, p.temperature, lane);
    const uint top_p_bits = fetch_setting(top_p, p.top_p, lane);
    const uint min_p_bits = fetch_setting(min_p, p.min_p, lane);
    const uint presence_bits = fetch_setting(presence_penalty, p.presence_penalty, lane);
    const uint repetition_bits = fetch_setting(repetition_penalty, p.repetition_penalty, lane);

    const float sharpness = sharpness_of(from_bits(temperature_bits, p.temperature.dtype));
    const float share = from_bits(top_p_bits, p.top_p.dtype);
    Settings s;
    s.sharpness = p.uniforms.present ? sharpness : 0.0f;
    s.top_k = k < p.vocabulary ? max(k, 0) : 0;
    s.top_p = p.top_p.present && share < 1.0f ? to_unit(share) : 1.0f;
    s.min_p = to_unit(from_bits(min_p_bits, p.min_p.dtype));
    s.presence = valid_penalty(from_bits(presence_bits, p.presence_penalty.dtype));
    s.repetition = valid_repetition(from_bits(repetition_bits, p.repetition_penalty.dtype));
    s.filtered = s.sharpness > 0.0f && (s.top_k > 0 || s.top_p < 1.0f || s.min_p > 0.0f);
    s.penalised = s.presence != 0.0f || s.repetition != 1.0f;
    return s;
}

// Whether the scan leaves a float32 copy of the lane's penalised logits, for the later stages.
inline bool is_copied(Settings s) {
    return s.filtered || (s.penalised && s.sharpness > 0.0f);
}

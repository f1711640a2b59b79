// How the speculative ops take temperatures and uniforms, whatever a buffer holds.
#pragma once

#include "common/fetch.h"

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

// How the speculative ops read temperatures and uniforms, whatever a buffer holds.
#pragma once

#include "kernel.h"

namespace {

// One over a lane's temperature, or 0 if the lane is greedy.
inline float sharpness_of(const void *temperature, const Operand &layout, const Operand &uniforms,
                          int64_t lane) {
    if (!layout.present || !uniforms.present)
        return 0.f;
    const float value = load_any(temperature, layout.dtype, lane * layout.stride[0]);
    return value >= 0x1p-126f ? 1.f / min(value, 1e30f) : 0.f;
}

// A uniform or a probability, held to [0, 1]. NaN counts as 0.
inline float load_unit(const void *base, const Operand &layout, int64_t lane, int64_t row,
                       int64_t column = 0) {
    const int64_t *stride = layout.stride;
    const int64_t index = lane * stride[0] + row * stride[1] + column * stride[2];
    return min(max(load_any(base, layout.dtype, index), 0.f), 1.f);
}

// Shares of a softmax, relative to that of the best logit. NaN has none.
MRT_INLINE F32 weights_of(F32 logits, float best, float sharpness) {
    const F32 exponent = (logits - best) * sharpness;
    return F32(I32(exp_in_range(exponent)) & (exponent >= EXP_LOWEST));
}

inline float weight_of(float logit, float best, float sharpness) {
    return weights_of(splat(logit), best, sharpness)[0];
}

inline bool is_finite(float x) {
    return x > -INF && x < INF;
}

// The first item whose running sum exceeds `target`, or else the last that has any mass. On return
// `target` is what was left of it at that item: infinity, in the latter case.
template <typename Mass>
int64_t draw_index(int64_t count, double &target, const Mass &mass_of) {
    int64_t last = 0;
    for (int64_t index = 0; index < count; ++index) {
        const double mass = mass_of(index);
        if (mass > target)
            return index;
        target -= mass;
        last = mass > 0 ? index : last;
    }
    target = INF;
    return last;
}

// The target for `draw_index`.
inline double share_of(double total, float uniform) {
    return uniform < 1.f ? total * uniform : INF;
}

} // namespace

// Logits as weights, and a draw by running sum.
#pragma once

// Turns logits into shares of a softmax, relative to that of the best. NaN has none. Each step is
// taken for all N vectors before the next: one long chain alone leaves the multipliers idle.
template <int N>
MRT_INLINE void to_weights(F32 (&x)[N], float best, float sharpness) {
    // A minimax fit of 2^r on |r| <= 1/2, good to 1e-7, highest degree first.
    constexpr float FIT[] = {0.00132647271f, 0.00967151286f, 0.0555073375f,
                             0.240222421f,   0.693146978f,   1.f};
    F32 whole[N], fraction[N];
    MRT_UNROLL
    for (int i = 0; i < N; ++i) {
        whole[i] = mul_add(x[i] - best, sharpness, splat(ROUNDER));
        fraction[i] = mul_add(x[i] - best, sharpness, ROUNDER - whole[i]);
        x[i] = splat(FIT[0]);
    }
    MRT_UNROLL
    for (int term = 1; term < 6; ++term) {
        MRT_UNROLL
        for (int i = 0; i < N; ++i)
            x[i] = mul_add(x[i], fraction[i], splat(FIT[term]));
    }
    MRT_UNROLL
    for (int i = 0; i < N; ++i)
        x[i] = F32((U32(x[i]) + (U32(whole[i]) << 23)) & U32(whole[i] > ROUNDER - 126));
}

MRT_INLINE F32 weights_of(F32 logits, float best, float sharpness) {
    F32 x[1] = {logits};
    to_weights(x, best, sharpness);
    return x[0];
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

// The log of the decay, as shaders/common/gates.h has it and explains it.
#pragma once

MRT_INLINE F32 scaled_softplus(F32 rate, F32 x) {
    const F32 step = softplus(x), infinite = F32(I32(splat(INF)) | (I32(rate) & INT32_MIN));
    return select(abs(rate + step) == INF, infinite, rate * step);
}

MRT_INLINE F32 log_decay_of(F32 a_log, F32 x) {
    // A model's gates need no care, and a branch keeps its cost out of their chain of operations.
    if (__builtin_expect(!mask_bits((abs(a_log) > 17.f) | (abs(x) > 17.f)), 1))
        return -exp(a_log) * softplus(x);
    const F32 moved = max(min(a_log, -17.f - x), F32{});
    return scaled_softplus(-exp(a_log - moved), x + moved);
}

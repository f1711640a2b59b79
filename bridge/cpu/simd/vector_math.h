// Elementary functions of each lane, accurate to a few units in the last place. NaN gives NaN.
#pragma once

#include "vector_memory.h"

namespace {

// Coefficients come lowest degree first.
template <typename... Rest>
MRT_INLINE F32 polynomial(F32 x, float constant, Rest... rest) {
    if constexpr (sizeof...(Rest) == 0)
        return splat(constant);
    else
        return mul_add(polynomial(x, rest...), x, splat(constant));
}

// ln 2 in two pieces, the first so short that its product with an exponent is exact.
constexpr float LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;
constexpr float ROUNDER = 0x1.8p23f; // a sum with it holds the nearest integer in its low bits
constexpr float LOG2_E = 1.44269504f;
// A minimax fit to exp on |r| <= ln 2 / 2.
constexpr float EXP_SERIES[] = {
    1.f, 1.f, 0.49999994f, 0.166665211f, 0.041668389f, 0.00836871564f, 0.00138146023f};
// Between these, exp gives a normal float.
constexpr float EXP_LOWEST = -87.3365f, EXP_HIGHEST = 88.72283f;

// Only for EXP_LOWEST <= x <= EXP_HIGHEST.
MRT_INLINE F32 exp_in_range(F32 x) {
    const F32 sum = mul_add(x, LOG2_E, splat(ROUNDER)), n = sum - ROUNDER;
    const F32 r = mul_add(n, -LN2_LOW, mul_add(n, -LN2_HIGH, x));
    F32 y = splat(EXP_SERIES[6]);
    MRT_UNROLL
    for (int degree = 5; degree >= 0; --degree)
        y = mul_add(y, r, splat(EXP_SERIES[degree]));
    return F32(U32(y) + (U32(sum) << 23));
}

// A subnormal result is given as 0, which costs the same on every processor.
MRT_INLINE F32 exp(F32 x) {
    const F32 y = select(x <= EXP_HIGHEST, exp_in_range(x), x + INF);
    return F32(I32(y) & ~(x < EXP_LOWEST));
}

MRT_INLINE F32 log(F32 x) {
    const I32 tiny = x < 0x1p-126f;
    const U32 bits = U32(select(tiny, x * 0x1p23f, x));
    const I32 exponent = I32(bits - U32(splat(0.70710678f))) >> 23;
    const F32 m = F32(bits - (U32(exponent) << 23)), n = to_float(exponent - (tiny & 23));
    // log m = 2 atanh(s), and |s| < 0.172.
    const F32 s = (m - 1.f) / (m + 1.f);
    const F32 tail = s * polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
    const F32 y = mul_add(n, LN2_HIGH, mul_add(n, LN2_LOW, tail));
    const F32 outside = select(x == 0.f, splat(-INF), splat(__builtin_nanf("")));
    return select(x > 0.f, select(x < INF, y, x), outside);
}

// log(1 + exp(x)), as max(x, 0) + log1p(e) with e = exp(-|x|) <= 1.
MRT_INLINE F32 softplus(F32 x) {
    const F32 e = exp(-abs(x)), s = e / (e + 2.f);
    const F32 series =
        polynomial(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
    return mul_add(s, series, max(x, F32{}));
}

MRT_INLINE F32 sigmoid(F32 x) {
    return 1.f / (1.f + exp(-x));
}

// x / (1 + exp(-x)), for several vectors in step: the chain of dependent operations is longer than
// a processor looks ahead. Far below 0, where the result is tiny, its error grows to |x| ulp.
template <int N>
MRT_INLINE void silu(F32 (&x)[N]) {
    constexpr float BIASED = ROUNDER + 127; // so that the sum's low bits are a float's exponent
    // A minimax fit to 2^r on |r| <= 1/2.
    constexpr float SERIES[] = {1.f,           0.693147004f,   0.240222424f,
                                0.0555073395f, 0.00967153441f, 0.00132646994f};
    F32 r[N], power[N], y[N];
    MRT_UNROLL
    for (int i = 0; i < N; ++i) {
        // At the lower limit the power is infinite, and at the upper one too small to matter.
        const F32 limited = min(max(x[i], splat(-88.7f)), splat(40.f));
        const F32 sum = mul_add(limited, -LOG2_E, splat(BIASED));
        r[i] = mul_add(limited, -LOG2_E, BIASED - sum);
        power[i] = F32(U32(sum) << 23);
        y[i] = splat(SERIES[5]);
    }
    MRT_UNROLL
    for (int degree = 4; degree >= 0; --degree) {
        MRT_UNROLL
        for (int i = 0; i < N; ++i)
            y[i] = mul_add(y[i], r[i], splat(SERIES[degree]));
    }
    MRT_UNROLL
    for (int i = 0; i < N; ++i)
        x[i] /= mul_add(y[i], power[i], splat(1.f));
}

MRT_INLINE F32 silu(F32 x) {
    F32 one[1] = {x};
    silu(one);
    return one[0];
}

} // namespace

// Passes over one segment of a row of logits.
#pragma once

#include "sampling/params.h"
#include "softmax.h"

// Past the end of a segment there is only -inf.
template <typename T>
MRT_INLINE F32 load_logits(const T *at, int64_t count) {
    return select(first_lanes(count), load(at, count), splat(-INF));
}

constexpr int CHAINS = 4, STEP = CHAINS * LANES;
constexpr size_t FETCH_AHEAD = 2048; // bytes

template <typename T>
MRT_INLINE void load_step(const T *at, F32 (&x)[CHAINS]) {
    MRT_UNROLL
    for (int chain = 0; chain < CHAINS; ++chain)
        x[chain] = load(at + chain * LANES);
}

// The same values in any order. Splitting bfloat16 into even and odd ones needs no shuffle.
template <typename T>
MRT_INLINE void load_unordered(const T *at, F32 (&x)[CHAINS]) {
    load_step(at, x);
}
MRT_INLINE void load_unordered(const Bfloat *at, F32 (&x)[CHAINS]) {
    MRT_UNROLL
    for (int chain = 0; chain < CHAINS; chain += 2) {
        const U32 pairs = load_bits<U32>(at + chain * LANES);
        x[chain] = F32(pairs << 16);
        x[chain + 1] = F32(pairs & 0xffff0000u);
    }
}

template <typename T>
float best_of(const T *logits, int64_t length) {
    F32 best[CHAINS] = {splat(-INF), splat(-INF), splat(-INF), splat(-INF)}, x[CHAINS];
    int64_t at = 0;
    for (; at + STEP <= length; at += STEP) {
        for (size_t line = 0; line < sizeof(T[STEP]); line += 64)
            prefetch(uintptr_t(logits + at) + FETCH_AHEAD + line);
        load_unordered(logits + at, x);
        MRT_UNROLL
        for (int chain = 0; chain < CHAINS; ++chain)
            best[chain] = max(x[chain], best[chain]);
    }
    for (; at < length; at += LANES)
        best[0] = max(load_logits(logits + at, length - at), best[0]);
    return reduce_max(max(max(best[0], best[1]), max(best[2], best[3])));
}

// Fills whole vectors with the weights of `length` logits, and returns their sum.
template <typename T>
float weigh(const T *logits, int64_t length, float best, float sharpness, float *weights) {
    F32 sum = {}, x[CHAINS];
    int64_t at = 0;
    for (; at + STEP <= length; at += STEP) {
        // The next segment arrives while this one's exponentials are computed.
        for (size_t line = 0; line < sizeof(T[STEP]); line += 64)
            prefetch(uintptr_t(logits + at) + sizeof(T[SEGMENT]) + line);
        load_step(logits + at, x);
        to_weights(x, best, sharpness);
        MRT_UNROLL
        for (int chain = 0; chain < CHAINS; ++chain)
            store(weights + at + chain * LANES, x[chain]);
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    for (; at < length; at += LANES) {
        x[0] = weights_of(load_logits(logits + at, length - at), best, sharpness);
        store(weights + at, x[0]);
        sum += x[0];
    }
    return reduce_sum(sum);
}

// Advances a convolution's state: the last S inputs of each channel, oldest first.
#pragma once

#include "grid.h"

// A sequence's inputs to a block of channels. Rows are tokens, and columns channels.
struct ConvInputs {
    Grid x;     // from the sequence's first token
    Grid state; // `history` rows
    int history;
    bool fresh;

    MRT_INLINE ConvInputs at(int64_t channel) const {
        return {x.at(0, channel), state.at(0, channel), history, fresh};
    }
};

// Whether each channel's `rows` elements are adjacent, and directly follow the last channel's.
inline bool is_packed(const Grid &grid, int rows) {
    return grid.row == 1 && grid.column == rows;
}

// Copies a row, which may only widen to float.
template <typename From, typename To>
MRT_NOINLINE void copy_row_of(const From *from, int64_t from_step, To *to, int64_t to_step,
                              int64_t count) {
    int64_t i = 0;
    if constexpr (sizeof(From) == sizeof(To)) {
        if (from_step == 1 && to_step == 1)
            return void(__builtin_memmove(to, from, count * sizeof(To)));
        for (; i + 4 <= count; i += 4) {
            MRT_UNROLL
            for (int j = 0; j < 4; ++j)
                to[(i + j) * to_step] = from[(i + j) * from_step];
        }
        for (; i < count; ++i)
            to[i * to_step] = from[i * from_step];
    } else {
        for (; i < count; i += LANES)
            store(to + i * to_step, load(from + i * from_step, count - i, from_step), count - i,
                  to_step);
    }
}

inline void copy_row(const Grid &from, const Grid &to, int64_t count) {
    with_dtype(from.dtype, [&](auto type) {
        using T = decltype(type);
        const T *source = reinterpret_cast<const T *>(from.data);
        if (to.dtype == from.dtype)
            copy_row_of(source, from.column, reinterpret_cast<T *>(to.data), to.column, count);
        else
            copy_row_of(source, from.column, reinterpret_cast<float *>(to.data), to.column, count);
    });
}

// Vector J of LANES packed channels with S elements each, where every element holds its channel's
// x.
template <int S, int J, typename Vector, int... L>
MRT_INLINE Vector spread(Vector x) {
    if constexpr (sizeof...(L) < LANES)
        return spread<S, J, Vector, L..., int(sizeof...(L))>(x);
    else
        return shuffle<(J * LANES + L) / S...>(x, x);
}

// Vector J of such channels, moved down by one element, with x as each channel's newest.
template <int S, int J, int... L>
MRT_INLINE F32 shifted(const float *from, F32 x) {
#ifdef MRT_ISA_AVX2
    if constexpr (S == 4) { // each half holds one channel, and shuffles within halves are cheaper
        const F32 newest = _mm256_permute_ps(to_quad_order(x), J);
        return F32(_mm256_alignr_epi8(__m256i(newest), __m256i(load(from + J * LANES)), 4));
    }
#endif
    if constexpr (sizeof...(L) < LANES) {
        return shifted<S, J, L..., int(sizeof...(L))>(from, x);
    } else {
        F32 old = load(from + J * LANES + (J < S - 1));
        if (J == S - 1) // where a load from one element on would pass the end
            old = shuffle<min(L + 1, LANES - 1)...>(old, old);
        return shuffle<((J * LANES + L) % S == S - 1 ? LANES + L : L)...>(old, spread<S, J>(x));
    }
}

// These take one token into packed states, for whole vectors of channels.
template <int S>
MRT_NOINLINE void shift_floats(const float *from, const void *x, int dtype, float *to,
                               int64_t channels) {
    for (int64_t c = 0; c < channels; c += LANES, from += S * LANES, to += S * LANES) {
        const F32 newest = load_any(x, dtype, c, LANES);
        store(to, shifted<S, 0>(from, newest));
        store(to + LANES, shifted<S, 1>(from, newest));
        store(to + 2 * LANES, shifted<S, 2>(from, newest));
        if constexpr (S == 4)
            store(to + 3 * LANES, shifted<S, 3>(from, newest));
    }
}

// Four 16-bit inputs make one little-endian word.
inline void shift_words(const char *from, const char *x, char *to, int64_t channels) {
    typedef uint64_t U64 __attribute__((vector_size(sizeof(U32))));
    for (int64_t c = 0; c < channels; c += LANES, from += 2 * sizeof(U64), to += 2 * sizeof(U64)) {
        const U32 newest = load_widened(x + 2 * c);
        const U64 first = load_bits<U64>(from), second = load_bits<U64>(from + sizeof(U64));
        store_bits(to, first >> 16 | U64(spread<2, 0>(newest)) << 48);
        store_bits(to + sizeof(U64), second >> 16 | U64(spread<2, 1>(newest)) << 48);
    }
}

// Decoding's common cases. Returns how many channels it has done.
MRT_INLINE int64_t shift_once(const ConvInputs &in, const Grid &target, int64_t channels) {
    const int64_t whole = channels / LANES * LANES;
    const float *from = reinterpret_cast<const float *>(in.state.data);
    float *to = reinterpret_cast<float *>(target.data);
    if (target.dtype == FLOAT32 && in.history == 3)
        shift_floats<3>(from, in.x.data, in.x.dtype, to, whole);
    else if (target.dtype == FLOAT32 && in.history == 4)
        shift_floats<4>(from, in.x.data, in.x.dtype, to, whole);
    else if (in.history == 4)
        shift_words(in.state.data, in.x.data, target.data, whole);
    else
        return 0;
    return whole;
}

MRT_NOINLINE inline void shift_history(const ConvInputs &in, const Grid &target, int64_t kept,
                                       int64_t channels) {
    const int64_t history = in.history, old = max<int64_t>(history - kept, 0);
    if (in.fresh) {
        zero_rows(target, old, channels);
    } else if (old > 0 && is_packed(in.state, in.history) && is_packed(target, in.history)) {
        // What spills into the channel before lands where the new inputs go.
        __builtin_memmove(target.data, in.state.at(kept, 0).data,
                          (channels * history - kept) * float_size(target.dtype));
    } else {
        for (int64_t row = 0; row < old; ++row)
            copy_row(in.state.at(row + kept, 0), target.at(row, 0), channels);
    }
    for (int64_t row = old; row < history; ++row)
        copy_row(in.x.at(kept - history + row, 0), target.at(row, 0), channels);
}

// Writes the state as it is after `kept` tokens. `target` may be the state itself.
MRT_INLINE void advance_history(const ConvInputs &in, const Grid &target, int64_t kept,
                                int64_t channels) {
    const bool once = kept == 1 && !in.fresh && in.x.column == 1 &&
                      is_packed(in.state, in.history) && is_packed(target, in.history);
    const int64_t done = once ? shift_once(in, target, channels) : 0;
    if (done < channels)
        shift_history(in.at(done), target.at(0, done), kept, channels - done);
}

// One head of q, k or v, spread over a SIMD group: its RMS norm, its RoPE, and its store.
//
// A decode step's time is that of its longest chain of instructions, so the usual layouts move four
// elements at a time, and rolled loops serve the rest.
#pragma once

#include "common/tile.h"
#include "visible.h"

#define LARGEST_HALF 65504.0f

// A lane's share of SLICE elements: those of four pairs, which RoPE turns without shuffles.
struct Slice {
    float4 low, high;
};

template <int Slices>
struct Head {
    Slice slice[Slices];
};

// Which elements are in a lane's Slice. The first `apart` pairs of a head are that far apart, and
// the others share out what is left of its 2 * `pairs` elements.
struct Pairs {
    int first, pairs, apart;
};

template <int Slices>
inline Pairs pairs_of(int slice, int apart, Place at) {
    const Pairs own = {slice * SLICE / 2 + 4 * int(at.lane), Slices * SLICE / 2, apart};
    return own;
}

// Element n of a lane's eight.
inline int element_of(Pairs own, int n) {
    const int pair = own.first + n % 4;
    if (n < 4)
        return pair < own.apart ? pair : pair + own.apart;
    return pair + (pair < own.apart ? own.apart : own.pairs);
}

// Moves a lane's elements down by one, so that a rolled loop can visit them all.
inline Slice shifted(Slice x, float last) {
    const Slice moved = {float4(x.low.y, x.low.z, x.low.w, x.high.x),
                         float4(x.high.y, x.high.z, x.high.w, last)};
    return moved;
}

template <typename T>
inline Slice load_quads(const device T *from, Pairs own, int count) {
    const int low = element_of(own, 0), high = element_of(own, 4);
    const Slice x = {low < count ? load4(from + low) : float4(0.0f),
                     high < count ? load4(from + high) : float4(0.0f)};
    return x;
}

inline Slice load_slice(constant AttentionParams &p, const device uchar *base,
                        constant Operand &array, long first, Pairs own) {
    if (array.aligned && p.whole_quads) {
        if (array.dtype == FLOAT32)
            return load_quads((const device float *)base + first, own, p.dim);
        if (array.dtype == FLOAT16)
            return load_quads((const device half *)base + first, own, p.dim);
        return load_quads((const device bf16 *)base + first, own, p.dim);
    }
    Slice x = {float4(0.0f), float4(0.0f)};
    ROLLED for (int n = 0; n < 8 && array.present; ++n) {
        const int element = element_of(own, n);
        x = shifted(x, element < p.dim ? load_any(base, array.dtype, first + element) : 0.0f);
    }
    return x;
}

// The head from element `first` on, with zeros past its end.
template <int Slices>
inline Head<Slices> load_head(constant AttentionParams &p, const device uchar *base,
                              constant Operand &array, long first, int apart, Place at) {
    Head<Slices> x;
    UNROLL for (int s = 0; s < Slices; ++s) {
        x.slice[s] = load_slice(p, base, array, first, pairs_of<Slices>(s, apart, at));
    }
    return x;
}

template <typename T>
inline void store_quads(device T *to, Pairs own, int count, Slice x) {
    const int low = element_of(own, 0), high = element_of(own, 4);
    if (low < count)
        store4(to + low, x.low);
    if (high < count)
        store4(to + high, x.high);
}

template <int Slices>
inline void store_head(constant AttentionParams &p, device uchar *base, constant Operand &array,
                       long first, int apart, Head<Slices> head, Place at) {
    UNROLL for (int s = 0; s < Slices; ++s) {
        const Pairs own = pairs_of<Slices>(s, apart, at);
        Slice x = head.slice[s];
        if (!array.aligned || !p.whole_quads) {
            ROLLED for (int n = 0; n < 8; ++n, x = shifted(x, 0.0f)) {
                const int element = element_of(own, n);
                if (element < p.dim)
                    store_any(base, array.dtype, first + element * array.stride[3], x.low.x);
            }
        } else if (array.dtype == FLOAT32) {
            store_quads((device float *)base + first, own, p.dim, x);
        } else if (array.dtype == FLOAT16) {
            store_quads((device half *)base + first, own, p.dim, x);
        } else {
            store_quads((device bf16 *)base + first, own, p.dim, x);
        }
    }
}

// float16 saturates, since one infinite key or value would spoil the rest of its sequence.
inline float4 rounded(float4 x, int dtype) {
    UNROLL for (int i = 0; i < 4 && dtype == FLOAT16; ++i) {
        x[i] = float(half(fabs(x[i]) > LARGEST_HALF ? copysign(LARGEST_HALF, x[i]) : x[i]));
    }
    UNROLL for (int i = 0; i < 4 && dtype == BFLOAT16; ++i) {
        x[i] = as_type<float>(rounded_pair(bf16(0), 0.0f, x[i]));
    }
    return x;
}

// A head as a cache holds it.
template <int Slices>
inline Head<Slices> rounded(Head<Slices> x, int dtype) {
    UNROLL for (int s = 0; s < Slices; ++s) {
        x.slice[s].low = rounded(x.slice[s].low, dtype);
        x.slice[s].high = rounded(x.slice[s].high, dtype);
    }
    return x;
}

template <int Slices>
inline Head<Slices> scaled(Head<Slices> x, float factor) {
    UNROLL for (int s = 0; s < Slices; ++s) {
        x.slice[s].low *= factor;
        x.slice[s].high *= factor;
    }
    return x;
}

template <int Slices>
inline float head_dot(Head<Slices> a, Head<Slices> b) {
    float4 parts = float4(0.0f);
    UNROLL for (int s = 0; s < Slices; ++s) {
        parts = fma(a.slice[s].low, b.slice[s].low, fma(a.slice[s].high, b.slice[s].high, parts));
    }
    return simd_sum((parts.x + parts.y) + (parts.z + parts.w));
}

template <int Slices>
inline float inverse_rms(constant AttentionParams &p, Head<Slices> x) {
    return rsqrt(fma(head_dot(x, x), p.inverse_dim, p.eps));
}

// The pairs that a lane turns. Interleaved ones lie within the quads of a head with none apart.
inline int4 turned_pairs(constant AttentionParams &p, Pairs own) {
    return p.interleaved ? own.first / 2 + int4(0, 1, own.pairs / 2, own.pairs / 2 + 1)
                         : own.first + int4(0, 1, 2, 3);
}

// Those of a lane's pairs, apart from their use so that they can be loaded early.
template <int Slices>
struct Frequencies {
    float4 slice[Slices];
};

template <int Slices>
inline Frequencies<Slices> load_frequencies(constant AttentionParams &p,
                                            const device float *frequencies, Place at) {
    Frequencies<Slices> own;
    UNROLL for (int s = 0; s < Slices; ++s) {
        const int4 pairs = turned_pairs(p, pairs_of<Slices>(s, 0, at));
        UNROLL for (int i = 0; i < 4; ++i) {
            own.slice[s][i] = pairs[i] < p.turned ? frequencies[pairs[i]] : 0.0f;
        }
    }
    return own;
}

struct Rotation {
    float4 cosine, sine;
};

// Rounding position * frequency would lose 0.008 radians at position 200,000, and Metal's sin and
// cos promise little out there. So whole turns are taken from the exact product, with 2 pi in two
// parts, and half of what is left goes through Taylor's series.
inline Rotation rotation_at(constant AttentionParams &p, float4 frequencies, int position) {
    const float4 steps = float4(0.5f * float(position));
    const float4 high = steps * frequencies, low = fma(steps, frequencies, -high);
    const float4 turns = rint(high * 0.318309886f);
    const float4 rough = fma(turns, float4(-3.14159274f), high) + low;
    const float4 x = clamp(fma(turns, float4(8.74227766e-8f), rough), float4(-3.0f), float4(3.0f));
    float4 s = float4(-1.0f / 39916800.0f), c = float4(1.0f / 479001600.0f);
    float term = 1.0f / 3628800.0f;
    UNROLL for (int power = 10; power > 0; power -= 2) {
        const float sign = power % 4 == 0 ? 1.0f : -1.0f;
        c = fma(c, x * x, float4(sign * term));
        s = fma(s, x * x, float4(-sign * term * float(power)));
        term *= float(power * (power - 1));
    }
    c = fma(c, x * x, float4(1.0f));
    s *= x;
    const Rotation by = {(c - s) * (c + s) * p.rope_scale, s * c * (2.0f * p.rope_scale)};
    return by;
}

inline Slice turned(constant AttentionParams &p, Slice x, Rotation by, Pairs own) {
    const int4 pairs = turned_pairs(p, own);
    float4 a = p.interleaved ? float4(x.low.x, x.low.z, x.high.x, x.high.z) : x.low;
    float4 b = p.interleaved ? float4(x.low.y, x.low.w, x.high.y, x.high.w) : x.high;
    UNROLL for (int i = 0; i < 4; ++i) {
        const float first = a[i], second = b[i];
        if (pairs[i] < p.turned) {
            a[i] = fma(first, by.cosine[i], -second * by.sine[i]);
            b[i] = fma(second, by.cosine[i], first * by.sine[i]);
        }
    }
    x.low = p.interleaved ? float4(a.x, b.x, a.y, b.y) : a;
    x.high = p.interleaved ? float4(a.z, b.z, a.w, b.w) : b;
    return x;
}

// The norm, if there is one, and then the rotation. The result is multiplied by `scale`.
template <int Slices>
inline Head<Slices> roped(constant AttentionParams &p, Head<Slices> x, constant Operand &norm,
                          Head<Slices> gains, Frequencies<Slices> frequencies, int position,
                          float scale, Place at) {
    if (norm.present) {
        scale *= inverse_rms(p, x);
        UNROLL for (int s = 0; s < Slices; ++s) {
            x.slice[s].low *= gains.slice[s].low;
            x.slice[s].high *= gains.slice[s].high;
        }
    }
    x = scaled(x, scale);
    UNROLL for (int s = 0; s < Slices; ++s) {
        const Rotation by = rotation_at(p, frequencies.slice[s], position);
        x.slice[s] = turned(p, x.slice[s], by, pairs_of<Slices>(s, 0, at));
    }
    return x;
}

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

// What the template argument `Dim` says: see params.h.
#define USUAL (Dim > TWO_SLICES)
#define SLICES (USUAL ? (Dim + SLICE - 1) / SLICE : Dim)
#define DIM (USUAL ? Dim : p.dim)
#define PITCH (USUAL ? Dim : p.pitch)
#define KEY_DTYPE (USUAL ? FLOAT16 : p.key_cache.dtype)
#define VALUE_DTYPE (USUAL ? FLOAT16 : p.value_cache.dtype)

template <int Dim>
struct Head {
    Slice slice[SLICES];
};

// Which elements are in a lane's Slice. The first `apart` pairs of a head are that far apart, and
// the others share out what is left of its 2 * `pairs` elements.
struct Pairs {
    int first, pairs, apart;
};

template <int Dim>
inline Pairs pairs_of(int slice, int apart, Place at) {
    return {slice * SLICE / 2 + 4 * int(at.lane), SLICES * SLICE / 2, apart};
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
    return {float4(x.low.y, x.low.z, x.low.w, x.high.x),
            float4(x.high.y, x.high.z, x.high.w, last)};
}

template <typename T>
inline Slice load_quads(const device T *from, Pairs own, int count) {
    const int low = element_of(own, 0), high = element_of(own, 4);
    // Not `?:`, for which NVRTC would load the zeros from memory.
    Slice x;
    x.low = x.high = float4(0.0f);
    if (low < count)
        x.low = load4(from + low);
    if (high < count)
        x.high = load4(from + high);
    return x;
}

// The head from element `first` on, with zeros past its end, or in place of an absent array.
template <int Dim>
inline Head<Dim> load_head(constant AttentionParams &p, const device uchar *base,
                           constant Operand &array, long first, int apart, Place at) {
    Head<Dim> head;
    UNROLL for (int s = 0; s < SLICES; ++s) {
        const Pairs own = pairs_of<Dim>(s, apart, at);
        Slice x;
        x.low = x.high = float4(0.0f);
        if (USUAL) {
            x = load_quads((const device float *)base + first, own, array.present ? DIM : 0);
        } else if (!array.aligned || !p.whole_quads) {
            ROLLED for (int n = 0; n < 8 && array.present; ++n) {
                const int element = element_of(own, n);
                x = shifted(x, element < DIM ? load_any(base, array.dtype, first + element) : 0.0f);
            }
        } else if (array.dtype == FLOAT32) {
            x = load_quads((const device float *)base + first, own, DIM);
        } else if (array.dtype == FLOAT16) {
            x = load_quads((const device half *)base + first, own, DIM);
        } else {
            x = load_quads((const device bf16 *)base + first, own, DIM);
        }
        head.slice[s] = x;
    }
    return head;
}

template <typename T>
inline void store_quads(device T *to, Pairs own, int count, Slice x) {
    const int low = element_of(own, 0), high = element_of(own, 4);
    if (low < count)
        store4(to + low, x.low);
    if (high < count)
        store4(to + high, x.high);
}

template <int Dim>
inline void store_head(constant AttentionParams &p, device uchar *base, constant Operand &array,
                       long first, int apart, Head<Dim> head, Place at) {
    UNROLL for (int s = 0; s < SLICES; ++s) {
        const Pairs own = pairs_of<Dim>(s, apart, at);
        Slice x = head.slice[s];
        if (USUAL) {
            store_quads((device half *)base + first, own, DIM, x);
        } else if (!array.aligned || !p.whole_quads) {
            ROLLED for (int n = 0; n < 8; ++n, x = shifted(x, 0.0f)) {
                const int element = element_of(own, n);
                if (element < DIM)
                    store_any(base, array.dtype, first + element * array.stride[3], x.low.x);
            }
        } else if (array.dtype == FLOAT32) {
            store_quads((device float *)base + first, own, DIM, x);
        } else if (array.dtype == FLOAT16) {
            store_quads((device half *)base + first, own, DIM, x);
        } else {
            store_quads((device bf16 *)base + first, own, DIM, x);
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
template <int Dim>
inline Head<Dim> rounded(Head<Dim> x, int dtype) {
    UNROLL for (int s = 0; s < SLICES; ++s) {
        x.slice[s].low = rounded(x.slice[s].low, dtype);
        x.slice[s].high = rounded(x.slice[s].high, dtype);
    }
    return x;
}

template <int Dim>
inline Head<Dim> scaled(Head<Dim> x, float factor) {
    UNROLL for (int s = 0; s < SLICES; ++s) {
        x.slice[s].low *= factor;
        x.slice[s].high *= factor;
    }
    return x;
}

template <int Dim>
inline float head_dot(Head<Dim> a, Head<Dim> b) {
    float4 parts = float4(0.0f);
    UNROLL for (int s = 0; s < SLICES; ++s) {
        parts = fma(a.slice[s].low, b.slice[s].low, fma(a.slice[s].high, b.slice[s].high, parts));
    }
    return simd_sum((parts.x + parts.y) + (parts.z + parts.w));
}

template <int Dim>
inline float inverse_rms(constant AttentionParams &p, Head<Dim> x) {
    return rsqrt(fma(head_dot(x, x), p.inverse_dim, p.eps));
}

// The pairs that a lane turns. Interleaved ones lie within the quads of a head with none apart.
inline int4 turned_pairs(constant AttentionParams &p, Pairs own) {
    return p.interleaved ? own.first / 2 + int4(0, 1, own.pairs / 2, own.pairs / 2 + 1)
                         : own.first + int4(0, 1, 2, 3);
}

// Those of a lane's pairs, apart from their use so that they can be loaded early.
template <int Dim>
struct Frequencies {
    float4 slice[SLICES];
};

template <int Dim>
inline Frequencies<Dim> load_frequencies(constant AttentionParams &p,
                                         const device float *frequencies, Place at) {
    Frequencies<Dim> own;
    UNROLL for (int s = 0; s < SLICES; ++s) {
        const int4 pairs = turned_pairs(p, pairs_of<Dim>(s, 0, at));
        UNROLL for (int i = 0; i < 4; ++i) {
            own.slice[s][i] = pairs[i] < p.turned ? frequencies[pairs[i]] : 0.0f;
        }
    }
    return own;
}

template <int Dim>
struct Rotations {
    float4 cosine[SLICES], sine[SLICES];
};

// Rounding position * frequency would lose 0.008 radians at position 200,000, and Metal's sin and
// cos promise little out there. So whole turns are taken from the exact product, with 2 pi in two
// parts, and half of what is left goes through Taylor's series.
template <int Dim>
inline Rotations<Dim> rotations_at(constant AttentionParams &p, Frequencies<Dim> own,
                                   int position) {
    Rotations<Dim> by;
    UNROLL for (int n = 0; n < SLICES; ++n) {
        const float4 steps = float4(0.5f * float(position));
        const float4 high = steps * own.slice[n], low = fma(steps, own.slice[n], -high);
        const float4 turns = rint(high * 0.318309886f);
        const float4 rough = fma(turns, float4(-3.14159274f), high) + low;
        const float4 x =
            clamp(fma(turns, float4(8.74227766e-8f), rough), float4(-3.0f), float4(3.0f));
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
        by.cosine[n] = (c - s) * (c + s) * p.rope_scale;
        by.sine[n] = s * c * (2.0f * p.rope_scale);
    }
    return by;
}

inline Slice turned(constant AttentionParams &p, Slice x, float4 cosine, float4 sine, Pairs own) {
    const int4 pairs = turned_pairs(p, own);
    float4 a = p.interleaved ? float4(x.low.x, x.low.z, x.high.x, x.high.z) : x.low;
    float4 b = p.interleaved ? float4(x.low.y, x.low.w, x.high.y, x.high.w) : x.high;
    UNROLL for (int i = 0; i < 4; ++i) {
        const float first = a[i], second = b[i];
        if (pairs[i] < p.turned) {
            a[i] = fma(first, cosine[i], -second * sine[i]);
            b[i] = fma(second, cosine[i], first * sine[i]);
        }
    }
    x.low = p.interleaved ? float4(a.x, b.x, a.y, b.y) : a;
    x.high = p.interleaved ? float4(a.z, b.z, a.w, b.w) : b;
    return x;
}

// The norm, if there is one, and then the rotation. The result is multiplied by `scale`.
template <int Dim>
inline Head<Dim> roped(constant AttentionParams &p, Head<Dim> x, constant Operand &norm,
                       Head<Dim> gains, Rotations<Dim> by, float scale, Place at) {
    if (norm.present) {
        scale *= inverse_rms(p, x);
        UNROLL for (int s = 0; s < SLICES; ++s) {
            x.slice[s].low *= gains.slice[s].low;
            x.slice[s].high *= gains.slice[s].high;
        }
    }
    x = scaled(x, scale);
    UNROLL for (int s = 0; s < SLICES; ++s) {
        x.slice[s] = turned(p, x.slice[s], by.cosine[s], by.sine[s], pairs_of<Dim>(s, 0, at));
    }
    return x;
}

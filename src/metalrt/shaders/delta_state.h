// The recurrent state in registers, and the one step function of decode, verify and commit.
//
// A team of eight lanes holds `Columns` whole columns of S, so a step needs shuffles but no
// barrier. Member m has rows 4m..4m + 3 of every 32. Sums follow that order, so the bits of a
// result depend on K alone: not on the state's layout, nor on how many columns or tokens a kernel
// takes.
#pragma once

#include "common.h"

#define TEAM 8
#define BAND 32 // rows that a team covers with one float4 each

struct Teammate {
    int member; // 0..TEAM
    int team;   // in the threadgroup
    int stride; // between the lanes of a team
};

// Adjacent lanes take adjacent memory: rows if the state runs along K, and otherwise columns.
inline Teammate teammate(bool along_k, Place at) {
    const int lane = int(at.lane);
    const int teams = 32 / TEAM;
    const Teammate me = {along_k ? lane % TEAM : lane / teams,
                         int(at.simd) * teams + (along_k ? lane / TEAM : lane % teams),
                         along_k ? 1 : teams};
    return me;
}

inline float team_sum(float x, Teammate me) {
#pragma unroll
    for (int distance = 1; distance < TEAM; distance *= 2)
        x += simd_shuffle_xor(x, ushort(distance * me.stride));
    return x;
}

inline float dot_onto(float sum, float4 a, float4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// K is padded with zeros to Keys.
template <int Keys, int Columns>
struct StateShare {
    float4 rows[Columns][Keys / BAND];
};

// Where a lane's share lies in a state array.
struct SharePlace {
    long first;
    long row_step, column_step;
    int rows, columns; // how many there are from its first on
    bool vectors;
};

inline SharePlace share_place(constant Operand &state, int slot, int head, int row, int column,
                              int key_dim, int value_dim, bool vectors) {
    const SharePlace place = {slot * state.stride[0] + head * state.stride[1] +
                                  row * state.stride[2] + column * state.stride[3],
                              state.stride[2],
                              state.stride[3],
                              key_dim - row,
                              value_dim - column,
                              vectors};
    return place;
}

// Leaves what lies outside the array as it is.
template <bool AlongK, int Keys, int Columns>
inline void load_share(thread StateShare<Keys, Columns> &share, const device float *state,
                       SharePlace place) {
    if (place.columns <= 0)
        return;
    if (place.vectors) {
#pragma unroll
        for (int band = 0; band < Keys / BAND; ++band) {
            if (band * BAND >= place.rows)
                continue;
            const device float *at = state + place.first;
#pragma unroll
            for (int i = 0; i < (AlongK ? Columns : 4); ++i) {
                if (AlongK) {
                    share.rows[i % Columns][band] = load4(at + i * place.column_step + band * BAND);
                    continue;
                }
                const device float *row = at + (band * BAND + i) * place.row_step;
                const float4 values =
                    Columns == 4 ? load4(row) : float4(*(const device float2 *)row, 0.0f, 0.0f);
#pragma unroll
                for (int c = 0; c < Columns; ++c)
                    share.rows[c][band][i] = values[c];
            }
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < Keys / TEAM; ++i) {
        const int row = i / 4 * BAND + i % 4;
#pragma unroll
        for (int c = 0; c < Columns; ++c)
            if (row < place.rows && c < place.columns)
                share.rows[c][i / 4][i % 4] =
                    state[place.first + row * place.row_step + c * place.column_step];
    }
}

template <bool AlongK, int Keys, int Columns>
inline void store_share(thread StateShare<Keys, Columns> &share, device float *state,
                        SharePlace place) {
    if (place.columns <= 0)
        return;
    if (place.vectors) {
#pragma unroll
        for (int band = 0; band < Keys / BAND; ++band) {
            if (band * BAND >= place.rows)
                continue;
            device float *at = state + place.first;
#pragma unroll
            for (int i = 0; i < (AlongK ? Columns : 4); ++i) {
                if (AlongK) {
                    store4(at + i * place.column_step + band * BAND, share.rows[i % Columns][band]);
                    continue;
                }
                device float *row = at + (band * BAND + i) * place.row_step;
                float4 values = float4(0.0f);
#pragma unroll
                for (int c = 0; c < Columns; ++c)
                    values[c] = share.rows[c][band][i];
                if (Columns == 4)
                    store4(row, values);
                else
                    *(device float2 *)row = float2(values.x, values.y);
            }
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < Keys / TEAM; ++i) {
        const int row = i / 4 * BAND + i % 4;
#pragma unroll
        for (int c = 0; c < Columns; ++c)
            if (row < place.rows && c < place.columns)
                state[place.first + row * place.row_step + c * place.column_step] =
                    share.rows[c][i / 4][i % 4];
    }
}

// One token, for a slice of `Width` columns. q and k are as they came, and their norms are factors.
template <int Keys, int Width>
struct Token {
    float4 q[Keys / 4], k[Keys / 4];
    float v[Width], o[Width];
    float decay, beta;
    float k_factor, q_factor; // q_factor includes the op's scale
    float overlap;            // k . q
};

// Fills in the factors, if `wanted`. A team takes a token, but all lanes call it together.
template <int Keys, int Width>
inline void weigh_token(threadgroup Token<Keys, Width> &token, bool wanted, bool l2norm,
                        float scale, Teammate me) {
    float kk = 0.0f, qq = 0.0f, kq = 0.0f;
#pragma unroll
    for (int band = 0; band < Keys / BAND; ++band) {
        const float4 k = token.k[band * TEAM + me.member];
        const float4 q = token.q[band * TEAM + me.member];
        kk = dot_onto(kk, k, k);
        qq = dot_onto(qq, q, q);
        kq = dot_onto(kq, k, q);
    }
    kk = team_sum(kk, me);
    qq = team_sum(qq, me);
    kq = team_sum(kq, me);
    if (wanted && me.member == 0) {
        token.k_factor = l2norm ? rsqrt(kk + 1e-6f) : 1.0f;
        token.q_factor = l2norm ? rsqrt(qq + 1e-6f) * scale : scale;
        token.overlap = kq;
    }
}

// The output is read from the old state, as o = decay * S^T q + (k . q) * delta, so that both sums
// over K share one round of shuffles.
template <int Keys, int Columns, int Width>
inline void delta_step(thread StateShare<Keys, Columns> &share,
                       threadgroup Token<Keys, Width> &token, Teammate me) {
    float4 k[Keys / BAND];
    float recalled[Columns], read[Columns];
#pragma unroll
    for (int band = 0; band < Keys / BAND; ++band) {
        k[band] = token.k[band * TEAM + me.member];
        const float4 q = token.q[band * TEAM + me.member];
#pragma unroll
        for (int c = 0; c < Columns; ++c) {
            recalled[c] = dot_onto(band ? recalled[c] : 0.0f, share.rows[c][band], k[band]);
            read[c] = dot_onto(band ? read[c] : 0.0f, share.rows[c][band], q);
        }
    }
    const float decay = token.decay;
    const float recall = -decay * token.k_factor;
    const float gain = token.beta * token.k_factor;
    float outputs[Columns];
#pragma unroll
    for (int c = 0; c < Columns; ++c) {
        const float value = token.v[me.team * Columns + c];
        const float delta = gain * fma(recall, team_sum(recalled[c], me), value);
        outputs[c] = token.q_factor * fma(token.overlap, delta, decay * team_sum(read[c], me));
#pragma unroll
        for (int band = 0; band < Keys / BAND; ++band)
            share.rows[c][band] = fma(k[band], float4(delta), share.rows[c][band] * decay);
    }
    if (me.member == 0) {
#pragma unroll
        for (int c = 0; c < Columns; ++c)
            token.o[me.team * Columns + c] = outputs[c];
    }
}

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
    bool vectors;      // the layout allows wide accesses
};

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

// One token, for a slice of `Width` columns. q has the op's scale in it.
template <int Keys, int Width>
struct Token {
    float4 inputs[(2 * Keys + Width) / 4]; // q, k and v
    float o[Width];
    float2 gates; // exp(g) and beta
};

// The output is read from the old state, as o = decay * S^T q + (k . q) * delta, so that all the
// sums over K share one round of shuffles.
template <int Keys, int Columns, int Width>
inline void delta_step(thread StateShare<Keys, Columns> &share,
                       threadgroup Token<Keys, Width> &token, Teammate me) {
    float4 k[Keys / BAND];
    float recalled[Columns], read[Columns];
    float overlap = 0.0f;
#pragma unroll
    for (int band = 0; band < Keys / BAND; ++band) {
        k[band] = token.inputs[Keys / 4 + band * TEAM + me.member];
        const float4 q = token.inputs[band * TEAM + me.member];
        overlap = dot_onto(overlap, k[band], q);
#pragma unroll
        for (int c = 0; c < Columns; ++c) {
            recalled[c] = dot_onto(band ? recalled[c] : 0.0f, share.rows[c][band], k[band]);
            read[c] = dot_onto(band ? read[c] : 0.0f, share.rows[c][band], q);
        }
    }
    overlap = team_sum(overlap, me);
    const float decay = token.gates.x;
    const threadgroup float *values =
        (const threadgroup float *)token.inputs + 2 * Keys + me.team * Columns;
    float outputs[Columns];
#pragma unroll
    for (int c = 0; c < Columns; ++c) {
        const float delta = token.gates.y * fma(-decay, team_sum(recalled[c], me), values[c]);
        outputs[c] = fma(overlap, delta, decay * team_sum(read[c], me));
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

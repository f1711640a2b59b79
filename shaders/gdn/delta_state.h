// The recurrent state in registers, and the one step function of decode, verify and commit.
//
// A team of eight lanes holds `Columns` whole columns of S, so a step needs shuffles but no
// barrier. Member m has rows 4m..4m + 3 of every 32. Sums follow that order, so the bits of a
// result depend on K alone: not on the state's layout, nor on how many columns or tokens a kernel
// takes.
#pragma once

#include "common/common.h"
#include "common/gates.h"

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
    UNROLL for (int distance = 1; distance < TEAM; distance *= 2) x +=
        simd_shuffle_xor(x, ushort(distance * me.stride));
    return x;
}

// K is padded with zeros to Keys.
template <int Keys, int Columns>
struct StateShare {
    float4 rows[Columns][Keys / BAND];
};

template <int Keys, int Columns>
inline void clear_share(thread StateShare<Keys, Columns> &share) {
    UNROLL for (int i = 0; i < Columns * Keys / BAND; ++i) share.rows[i % Columns][i / Columns] =
        float4(0.0f);
}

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
        UNROLL for (int band = 0; band < Keys / BAND; ++band) {
            if (band * BAND >= place.rows)
                continue;
            const device float *at = state + place.first;
            UNROLL for (int i = 0; i < (AlongK ? Columns : 4); ++i) {
                if (AlongK) {
                    share.rows[i % Columns][band] = load4(at + i * place.column_step + band * BAND);
                    continue;
                }
                const device float *row = at + (band * BAND + i) * place.row_step;
                const float4 values = Columns == 4 ? load4(row)
                                      : Columns == 2
                                          ? float4(*(const device float2 *)row, 0.0f, 0.0f)
                                          : float4(*row);
                UNROLL for (int c = 0; c < Columns; ++c) share.rows[c][band][i] = values[c];
            }
        }
        return;
    }
    UNROLL for (int i = 0; i < Keys / TEAM; ++i) {
        const int row = i / 4 * BAND + i % 4;
        UNROLL for (int c = 0; c < Columns; ++c) if (row < place.rows && c < place.columns)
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
        UNROLL for (int band = 0; band < Keys / BAND; ++band) {
            if (band * BAND >= place.rows)
                continue;
            device float *at = state + place.first;
            UNROLL for (int i = 0; i < (AlongK ? Columns : 4); ++i) {
                if (AlongK) {
                    store4(at + i * place.column_step + band * BAND, share.rows[i % Columns][band]);
                    continue;
                }
                device float *row = at + (band * BAND + i) * place.row_step;
                float4 values = float4(0.0f);
                UNROLL for (int c = 0; c < Columns; ++c) values[c] = share.rows[c][band][i];
                if (Columns == 4)
                    store4(row, values);
                else if (Columns == 1)
                    *row = values.x;
                else
                    *(device float2 *)row = float2(values.x, values.y);
            }
        }
        return;
    }
    UNROLL for (int i = 0; i < Keys / TEAM; ++i) {
        const int row = i / 4 * BAND + i % 4;
        UNROLL for (int c = 0; c < Columns; ++c) if (row < place.rows && c < place.columns)
            state[place.first + row * place.row_step + c * place.column_step] =
                share.rows[c][i / 4][i % 4];
    }
}

// Before tokens are stepped through, each SIMD group prepares one kind of input.
enum Feeder { QUERIES, KEYS, VALUES, GATES };

// One token, for a slice of `Width` columns. q has the op's scale in it.
template <int Keys, int Width>
struct Token {
    float4 inputs[(2 * Keys + Width) / 4]; // q, k and v
    float2 gates;                          // exp(g) and beta
};

// A step has three parts: member_sums, then adding them up over the team, then finish_step. The
// output is read from the old state, as o = decay * S^T q + (k . q) * delta, so that all the sums
// over K are added up at once.
template <int Keys, int Columns>
struct StepSums {
    float4 k[Keys / BAND];
    float recalled[Columns], read[Columns]; // S^T k and S^T q
    float overlap;                          // k . q
};

template <int Keys, int Columns, int Width>
inline StepSums<Keys, Columns> member_sums(thread StateShare<Keys, Columns> &share,
                                           threadgroup Token<Keys, Width> &token, Teammate me) {
    StepSums<Keys, Columns> sums;
    UNROLL for (int band = 0; band < Keys / BAND; ++band) {
        const float4 q = token.inputs[band * TEAM + me.member];
        const float4 k = token.inputs[Keys / 4 + band * TEAM + me.member];
        sums.k[band] = k;
        sums.overlap = dot_onto(band ? sums.overlap : 0.0f, k, q);
        UNROLL for (int c = 0; c < Columns; ++c) {
            sums.recalled[c] = dot_onto(band ? sums.recalled[c] : 0.0f, share.rows[c][band], k);
            sums.read[c] = dot_onto(band ? sums.read[c] : 0.0f, share.rows[c][band], q);
        }
    }
    return sums;
}

template <int Keys, int Columns>
inline void add_by_shuffles(thread StepSums<Keys, Columns> &sums, Teammate me) {
    UNROLL for (int c = 0; c < Columns; ++c) {
        sums.recalled[c] = team_sum(sums.recalled[c], me);
        sums.read[c] = team_sum(sums.read[c], me);
    }
    sums.overlap = team_sum(sums.overlap, me);
}

template <int Width>
struct TeamSums {
    float recalled[TEAM][Width], read[TEAM][Width], overlap[TEAM];
};

// In the order of team_sum.
inline float tree_sum(const threadgroup float *x, int step) {
    return ((x[0] + x[step]) + (x[2 * step] + x[3 * step])) +
           ((x[4 * step] + x[5 * step]) + (x[6 * step] + x[7 * step]));
}

// For a team that spans SIMD groups. Only a member that `answers` gets what the output needs.
template <int Keys, int Columns, int Width>
inline void add_through_memory(thread StepSums<Keys, Columns> &sums,
                               threadgroup TeamSums<Width> &all, Teammate me, bool answers) {
    const int column = me.team * Columns;
    UNROLL for (int c = 0; c < Columns; ++c) {
        all.recalled[me.member][column + c] = sums.recalled[c];
        all.read[me.member][column + c] = sums.read[c];
    }
    if (me.team == 0)
        all.overlap[me.member] = sums.overlap;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int c = 0; c < Columns; ++c) sums.recalled[c] =
        tree_sum((const threadgroup float *)all.recalled + column + c, Width);
    if (!answers)
        return;
    UNROLL for (int c = 0; c < Columns; ++c) sums.read[c] =
        tree_sum((const threadgroup float *)all.read + column + c, Width);
    sums.overlap = tree_sum(all.overlap, 1);
}

// Updates the state if it `advances`, and stores the first `answers` outputs from element `at` of
// o.
template <int Keys, int Columns, int Width>
inline void finish_step(thread StateShare<Keys, Columns> &share,
                        thread StepSums<Keys, Columns> &sums, threadgroup Token<Keys, Width> &token,
                        Teammate me, bool advances, int answers, device uchar *o, int dtype,
                        long at) {
    const float2 gates = token.gates;
    const float decay = gates.x;
    const threadgroup float *values =
        (const threadgroup float *)token.inputs + 2 * Keys + me.team * Columns;
    float deltas[Columns];
    UNROLL for (int c = 0; c < Columns; ++c) {
        deltas[c] = gates.y * fma(-decay, sums.recalled[c], values[c]);
        if (c < answers)
            store_any(o, dtype, at + c, fma(sums.overlap, deltas[c], decay * sums.read[c]));
    }
    if (!advances)
        return;
    UNROLL for (int band = 0; band < Keys / BAND; ++band) {
        UNROLL for (int c = 0; c < Columns; ++c) share.rows[c][band] =
            fma(sums.k[band], float4(deltas[c]), share.rows[c][band] * decay);
    }
}

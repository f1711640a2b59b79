// Products of 16 rows by 8 columns on the matrix units, from fragments that each lane makes in its
// own registers. A fragment is two cells, i = 0 and 1, of an 8 x 8 grid, and every k stands for
// eight terms of the sum.
//
//   left(cell 0, cell 1)   the terms of A[row(i)][column(i)] in x, and of eight rows below in y
//   a right cell           the terms of B[right_row(i)][right_column(i)], as bfloat16
//   a sum                  C[row(i)][column(i)] for both cells, and then for eight rows below
#pragma once

#include "common/tile.h"

#ifdef __CUDACC_RTC__

struct Fragments : TileUnit<false> {
    enum { ROOMY = 1 }; // a thread has 255 registers, and factors are packed

    struct Left {
        TilePairs part[4];
    };

    int right_row(int i) const { return column(i); }
    int right_column(int i) const { return row(i); }

    static Left left(const float4 *first, const float4 *second) {
        Left x;
        UNROLL for (int i = 0; i < 16; ++i) {
            const float4 *pair = (i < 8 ? first : second) + (i & 6);
            x.part[i / 4].r[i % 4] = rounded_pair(bf16(), pair[0][i % 2], pair[1][i % 2]);
        }
        return x;
    }
    // Four terms of a cell, from a byte for each: scale * (code - centre) + middle.
    static void put_codes(Left &x, int cell, int side, uint4 codes, float centre, float4 scale,
                          float4 middle) {
        const uint ones = 0x3f803f80u, shift = (as_type<uint>(-128.0f - centre) >> 16) * 0x10001u;
        UNROLL for (int i = 0; i < 4; ++i) {
            const int row = i % 2;
            uint pair = __byte_perm(0x43u, codes[row], i < 2 ? 0x0504 : 0x0706); // 128 + code
            asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(ones), "r"(shift));
            asm("fma.rn.bf16x2 %0, %0, %1, %2;"
                : "+r"(pair)
                : "r"(rounded_pair(bf16(), scale[row], scale[row])),
                  "r"(rounded_pair(bf16(), middle[row], middle[row])));
            x.part[2 * cell + side].r[i] = pair;
        }
    }
    static void multiply_add(float4 &sum, const Left &a, uint4 first, uint4 second) {
        UNROLL for (int i = 0; i < 4; ++i) {
            const uint4 b = i < 2 ? first : second;
            asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
                "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
                : "r"(a.part[i].r[0]), "r"(a.part[i].r[1]), "r"(a.part[i].r[2]),
                  "r"(a.part[i].r[3]), "r"(b[i % 2 * 2]), "r"(b[i % 2 * 2 + 1]));
        }
    }
};

#else

struct Fragments {
    enum { ROOMY = 0 }; // a thread has 128 registers

    typedef TileUnit<true> Unit;
    struct Left {
        float4 terms[8]; // in the order of a sum
    };

    Unit unit;

    void start(threadgroup TileProbe &probe, Place at) thread { unit.start(probe, at); }
    int row(int i) const thread { return unit.row(i); }
    int column(int i) const thread { return unit.column(i); }
    int right_row(int i) const thread { return unit.row(i); }
    int right_column(int i) const thread { return unit.column(i); }

    static Left left(thread const float4 *first, thread const float4 *second) {
        Left x;
        UNROLL for (int i = 0; i < 8; ++i) {
            x.terms[i] = float4(first[i].x, second[i].x, first[i].y, second[i].y);
        }
        return x;
    }
    static void multiply_add(thread float4 &sum, thread const Left &a, uint4 first, uint4 second) {
        simdgroup_float8x8 upper = Unit::block(sum.x, sum.y), lower = Unit::block(sum.z, sum.w);
        UNROLL for (int i = 0; i < 8; ++i) {
            const uint2 pairs = uint2(first[i / 2], second[i / 2]);
            const float2 terms = as_type<float2>(i % 2 ? pairs & 0xffff0000u : pairs << 16u);
            simdgroup_float8x8 b = Unit::block(terms.x, terms.y);
            simdgroup_float8x8 above = Unit::block(a.terms[i].x, a.terms[i].y);
            simdgroup_float8x8 below = Unit::block(a.terms[i].z, a.terms[i].w);
            simdgroup_multiply_accumulate(upper, above, b, upper);
            simdgroup_multiply_accumulate(lower, below, b, lower);
        }
        sum = float4(upper.thread_elements()[0], upper.thread_elements()[1],
                     lower.thread_elements()[0], lower.thread_elements()[1]);
    }
};

#endif

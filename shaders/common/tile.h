// Products of 16 x 16 tiles, each spread over one SIMD group and accumulated in float32.
// Each target has its own code for them.
//
// Tiles<T, Matrix> multiplies operands stored as T (float, half or bf16), on the matrix units if
// Matrix is set and with shuffles otherwise. Every lane of a SIMD group must make each call.
//
//   start(probe, at)                    once, by the whole threadgroup; it may hold a barrier
//   row(i), column(i)                   where element i of this lane's Tile lies
//   left(from, stride)                  A[m][k] = from[m * stride + k]
//   right(from, stride)                 B[k][n] = from[k * stride + n]
//   right_transposed(from, stride)      B[k][n] = from[n * stride + k]
//   left(tile)                          A = tile, which may be rounded to T
//   multiply_add(sum, left, right)      sum += A B
//   row_sums(tile), row_maxima(tile)    each element replaced by the sum or maximum of its row
//   PAIRED                              whether elements 2 * n and 2 * n + 1 are known neighbours
//
// Member functions here and in the kernels are qualified `thread`: from Metal 4.1 on, the members
// of an unqualified one cannot be passed as `thread` references.
//
// `from` is threadgroup memory whose rows start on 16-byte boundaries. Rows that are an odd number
// of 16-byte units apart avoid bank conflicts.
#pragma once

#include "common.h"

#define TILE 16

// A lane's share of four 8 x 8 blocks. Element i + 2 lies eight rows below element i, and element
// i + 4 eight columns to its right. Nothing else about the layout is fixed.
struct Tile {
    float e[8];
};

inline Tile zero_tile() {
    Tile tile;
    UNROLL for (int i = 0; i < 8; ++i) tile.e[i] = 0.0f;
    return tile;
}

// The bits of two adjacent 16-bit elements. The first argument only chooses their type.
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
inline uint rounded_pair(half, float low, float high) {
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
inline uint rounded_pair(bf16, float low, float high) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#else
inline uint rounded_pair(half, float low, float high) {
    return uint(as_type<ushort>(half(low))) | (uint(as_type<ushort>(half(high))) << 16);
}
inline uint rounded_pair(bf16, float low, float high) {
    return uint(to_bf16(low)) | (uint(to_bf16(high)) << 16);
}
#endif

// The nearest value of a type, which the first argument chooses.
inline float nearest(float, float x) {
    return x;
}
inline float nearest(half, float x) {
    return float(half(x));
}
inline float nearest(bf16, float x) {
    return as_type<float>(rounded_pair(bf16(0), 0.0f, x));
}

// max(0, x), but NaN for NaN.
inline float tile_rectified(float x) {
#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
#else
    return x < 0.0f ? 0.0f : x;
#endif
}

// Threadgroup memory for Tiles::start.
struct TileProbe {
    float cell[64];
};

// The layout of mma.sync, which the shuffles use too: four lanes to a row, two columns to a lane.
template <bool Matrix>
struct TileUnit {
    enum { PAIRED = 1 };
    int lane;

    void start(threadgroup TileProbe &, Place at) thread { lane = int(at.lane); }
    int row(int i) const thread { return (lane >> 2) + (i & 2) * 4; }
    int column(int i) const thread { return (lane & 3) * 2 + (i & 1) + (i & 4) * 2; }

    void multiply_add(thread Tile &sum, Tile a, Tile b) const thread {
        ROLLED for (int pair = 0; pair < 4; ++pair) {
            UNROLL for (int step = 0; step < 4; ++step) {
                const int odd = step & 1, block = step >> 1; // k = 8 * block + 2 * pair + odd
                const ushort a_lane = ushort((lane & 28) + pair);
                const ushort b_lane = ushort((2 * pair + odd) * 4 + (lane & 3));
                const float upper = simd_shuffle(a.e[4 * block + odd], a_lane);
                const float lower = simd_shuffle(a.e[4 * block + odd + 2], a_lane);
                UNROLL for (int n = 0; n < 4; ++n) {
                    const int i = (n & 1) + (n & 2) * 2;
                    const float factor = simd_shuffle(b.e[i + 2 * block], b_lane);
                    sum.e[i] = fma(upper, factor, sum.e[i]);
                    sum.e[i + 2] = fma(lower, factor, sum.e[i + 2]);
                }
            }
        }
    }

    Tile row_sums(Tile x) const thread {
        UNROLL for (int i = 0; i < 4; i += 2) {
            float total = (x.e[i] + x.e[i + 1]) + (x.e[i + 4] + x.e[i + 5]);
            total += simd_shuffle_xor(total, ushort(1));
            total += simd_shuffle_xor(total, ushort(2));
            x.e[i] = x.e[i + 1] = x.e[i + 4] = x.e[i + 5] = total;
        }
        return x;
    }

    Tile row_maxima(Tile x) const thread {
        UNROLL for (int i = 0; i < 4; i += 2) {
            float most = max(max(x.e[i], x.e[i + 1]), max(x.e[i + 4], x.e[i + 5]));
            most = max(most, simd_shuffle_xor(most, ushort(1)));
            most = max(most, simd_shuffle_xor(most, ushort(2)));
            x.e[i] = x.e[i + 1] = x.e[i + 4] = x.e[i + 5] = most;
        }
        return x;
    }
};

#ifndef __CUDACC_RTC__

// Operands are widened to float, as in MLX's matrix products, so no GPU needs the bfloat type.
template <>
struct TileUnit<true> {
    enum { PAIRED = 0 };
    int cell[2];

    // Apple does not specify which elements a lane holds, so load a block that names its cells.
    void start(threadgroup TileProbe &probe, Place at) thread {
        for (uint i = at.index; i < 64u; i += at.threads)
            probe.cell[i] = float(i);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_float8x8 cells;
        simdgroup_load(cells, probe.cell, 8);
        cell[0] = int(cells.thread_elements()[0]);
        cell[1] = int(cells.thread_elements()[1]);
    }
    int row(int i) const thread { return (cell[i & 1] >> 3) + (i & 2) * 4; }
    int column(int i) const thread { return (cell[i & 1] & 7) + (i & 4) * 2; }

    static simdgroup_float8x8 block(float first, float second) {
        simdgroup_float8x8 matrix = make_filled_simdgroup_matrix<float, 8>(0.0f);
        matrix.thread_elements()[0] = first;
        matrix.thread_elements()[1] = second;
        return matrix;
    }

    void multiply_add(thread Tile &sum, Tile a, Tile b) const thread {
        UNROLL for (int i = 0; i < 8; i += 2) {
            simdgroup_float8x8 total = block(sum.e[i], sum.e[i + 1]);
            UNROLL for (int k = 0; k < 2; ++k) {
                const int in_a = (i & 2) + 4 * k, in_b = (i & 4) + 2 * k;
                simdgroup_float8x8 first = block(a.e[in_a], a.e[in_a + 1]);
                simdgroup_float8x8 second = block(b.e[in_b], b.e[in_b + 1]);
                simdgroup_multiply_accumulate(total, first, second, total);
            }
            sum.e[i] = total.thread_elements()[0];
            sum.e[i + 1] = total.thread_elements()[1];
        }
    }

    Tile row_sums(Tile x) const thread {
        simdgroup_float8x8 ones = block(1.0f, 1.0f);
        UNROLL for (int i = 0; i < 4; i += 2) {
            simdgroup_float8x8 halves = block(x.e[i] + x.e[i + 4], x.e[i + 1] + x.e[i + 5]);
            simdgroup_float8x8 total = block(0.0f, 0.0f);
            simdgroup_multiply_accumulate(total, halves, ones, total);
            x.e[i] = x.e[i + 4] = total.thread_elements()[0];
            x.e[i + 1] = x.e[i + 5] = total.thread_elements()[1];
        }
        return x;
    }

    // Products with permutations exchange the columns, so the elements must be finite.
    Tile row_maxima(Tile x) const thread {
        UNROLL for (int i = 0; i < 4; i += 2) {
            float2 most = float2(max(x.e[i], x.e[i + 4]), max(x.e[i + 1], x.e[i + 5]));
            UNROLL for (int distance = 1; distance < 8; distance *= 2) {
                simdgroup_float8x8 own = block(most.x, most.y), other = block(0.0f, 0.0f);
                simdgroup_float8x8 exchange = block(float((row(0) ^ column(0)) == distance),
                                                    float((row(1) ^ column(1)) == distance));
                simdgroup_multiply_accumulate(other, own, exchange, other);
                most = max(most, float2(other.thread_elements()[0], other.thread_elements()[1]));
            }
            x.e[i] = x.e[i + 4] = most.x;
            x.e[i + 1] = x.e[i + 5] = most.y;
        }
        return x;
    }
};

#endif

template <typename T, bool Matrix>
struct Tiles {
    typedef Tile Factor;
    enum { PAIRED = TileUnit<Matrix>::PAIRED };

    TileUnit<Matrix> unit;

    void start(threadgroup TileProbe &probe, Place at) thread { unit.start(probe, at); }
    int row(int i) const thread { return unit.row(i); }
    int column(int i) const thread { return unit.column(i); }

    Factor gather(const threadgroup T *from, int down, int across) const thread {
        Tile tile;
        UNROLL for (int i = 0; i < 8; ++i) {
            tile.e[i] = to_float(from[row(i) * down + column(i) * across]);
        }
        return tile;
    }
    Factor left(Tile tile) const thread { return tile; }
    Factor left(const threadgroup T *from, int stride) const thread {
        return gather(from, stride, 1);
    }
    Factor right(const threadgroup T *from, int stride) const thread {
        return gather(from, stride, 1);
    }
    Factor right_transposed(const threadgroup T *from, int stride) const thread {
        return gather(from, 1, stride);
    }

    void multiply_add(thread Tile &sum, Factor a, Factor b) const thread {
        unit.multiply_add(sum, a, b);
    }
    Tile row_sums(Tile tile) const thread { return unit.row_sums(tile); }
    Tile row_maxima(Tile tile) const thread { return unit.row_maxima(tile); }
};

#ifdef __CUDACC_RTC__

// Four 8 x 8 blocks of 16-bit pairs, in the order of mma.sync's registers.
struct TilePairs {
    uint r[4];
};

#define TILE_FORMAT(T, NAME)                                                                       \
    inline void tile_mma(T, Tile &sum, const TilePairs &a, const TilePairs &b) {                   \
        UNROLL for (int n = 0; n < 2; ++n) {                                                       \
            float *c = sum.e + 4 * n;                                                              \
            asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME "." NAME ".f32 {%0, %1, %2, %3}, "   \
                "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
                : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                   \
                : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b.r[2 * n]),             \
                  "r"(b.r[2 * n + 1]));                                                            \
        }                                                                                          \
    }
TILE_FORMAT(half, "f16")
TILE_FORMAT(bf16, "bf16")

#define TILE_LOAD(FORM, x, from)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
                 : "=r"(x.r[0]), "=r"(x.r[1]), "=r"(x.r[2]), "=r"(x.r[3])                          \
                 : "r"(uint(__cvta_generic_to_shared(from)))                                       \
                 : "memory")

template <typename T>
struct Tiles<T, true> : TileUnit<false> {
    typedef TilePairs Factor;

    Factor left(const Tile &tile) const {
        Factor x;
        UNROLL for (int i = 0; i < 4; ++i) x.r[i] =
            rounded_pair(T(), tile.e[2 * i], tile.e[2 * i + 1]);
        return x;
    }
    Factor left(const T *from, int stride) const {
        Factor x;
        TILE_LOAD("", x, from + (lane & 15) * stride + (lane & 16) / 2);
        return x;
    }
    Factor right(const T *from, int stride) const {
        Factor x;
        TILE_LOAD(".trans", x, from + (lane & 15) * stride + (lane & 16) / 2);
        return x;
    }
    Factor right_transposed(const T *from, int stride) const {
        Factor x;
        TILE_LOAD("", x, from + ((lane & 7) + (lane & 16) / 2) * stride + (lane & 8));
        return x;
    }
    void multiply_add(Tile &sum, const Factor &a, const Factor &b) const {
        tile_mma(T(), sum, a, b);
    }
};

// A float is exactly the sum of three bfloat16 parts, and six of their nine products hold all that
// float32 would. TF32 would keep 11 bits.
template <>
struct Tiles<float, true> : TileUnit<false> {
    struct Factor {
        TilePairs part[3];
    };

    Factor left(Tile rest) const {
        Factor x;
        UNROLL for (int part = 0; part < 3; ++part) {
            UNROLL for (int i = 0; i < 4; ++i) {
                const uint low = as_type<uint>(rest.e[2 * i]) & 0xffff0000u;
                const uint high = as_type<uint>(rest.e[2 * i + 1]) & 0xffff0000u;
                x.part[part].r[i] = __byte_perm(low, high, 0x7632);
                rest.e[2 * i] -= as_type<float>(low);
                rest.e[2 * i + 1] -= as_type<float>(high);
            }
        }
        return x;
    }
    Factor gather(const float *from, int down, int across, bool is_right) const {
        Tile tile;
        UNROLL for (int i = 0; i < 8; ++i) {
            // A right factor's registers hold its transpose, with blocks 1 and 2 exchanged.
            const int j = is_right ? (i & 1) + (i & 2) * 2 + (i & 4) / 2 : i;
            tile.e[i] = from[row(j) * down + column(j) * across];
        }
        return left(tile);
    }
    Factor left(const float *from, int stride) const { return gather(from, stride, 1, false); }
    Factor right(const float *from, int stride) const { return gather(from, 1, stride, true); }
    Factor right_transposed(const float *from, int stride) const {
        return gather(from, stride, 1, true);
    }
    void multiply_add(Tile &sum, const Factor &a, const Factor &b) const {
        Tile product = zero_tile();
        UNROLL for (int order = 2; order > 0; --order) {
            UNROLL for (int i = 0; i <= order; ++i) {
                tile_mma(bf16(), product, a.part[i], b.part[order - i]);
            }
        }
        // The lower parts of an infinity are NaN; the leading product alone is then the answer.
        UNROLL for (int i = 0; i < 8; ++i) product.e[i] = isnan(product.e[i]) ? 0.0f : product.e[i];
        tile_mma(bf16(), product, a.part[0], b.part[0]);
        // Tensor cores truncate their sums, which would bias a long one.
        UNROLL for (int i = 0; i < 8; ++i) sum.e[i] += product.e[i];
    }
};

#endif

// How a SIMD group of indexer_scores loads its keys, and holds them as matrix operands.
#pragma once

#include "common/tile.h"
#include "indexer_keys.h"

#define MOST_SIMDS 8
#define MOST_KEYS 256 // that a threadgroup holds
#define SLICE_UNITS 8 // keys are staged in slices of this many 16-byte units a row
#define STAGE_UNITS (MOST_SIMDS * TILE * (SLICE_UNITS + 1))

// With D padded to `steps` tiles: elements per unit, units per head, and heads staged at a time.
#define PER_UNIT(T) int(16 / sizeof(T))
#define HEAD_UNITS(T, steps) ((steps) * int(sizeof(T)))
#define STAGE_HEADS(T, steps) (HEAD_UNITS(T, steps) <= 32 ? 32 : 16)

struct IndexerMemory {
    uint4 stage[STAGE_UNITS];
    float weights[32];
    float sums[MOST_KEYS];
    TileProbe probe;
};

// Unit `unit` of the row at `position`, as elements of T, with zeros past the row's end. Direct
// rows are aligned whole units of T. Otherwise a 16-bit T is the rows' own type, and float is any.
template <typename T, bool Direct>
inline uint4 load_unit(const device uchar *base, int dtype, long position, int unit, int dim) {
    const int first = unit * PER_UNIT(T);
    uint4 bits = uint4(0u);
    if (first >= dim)
        return bits;
    // A lazy framework cannot promise alignment when it plans, though its rows mostly have it.
    const device uchar *from = base + (position + first) * long(sizeof(T));
    if (Direct || ((sizeof(T) == 2 || dtype == FLOAT32) && first + PER_UNIT(T) <= dim &&
                   (reinterpret_cast<ulong>(from) & 15u) == 0u))
        return *(const device uint4 *)from;
    UNROLL for (int i = 0; i < PER_UNIT(T); ++i) {
        if (first + i < dim && sizeof(T) == 4)
            bits[i % 4] = as_type<uint>(load_any(base, dtype, position + first + i));
        else if (first + i < dim)
            bits[i / 2] |= uint(((const device ushort *)base)[position + first + i])
                           << (i % 2 * 16);
    }
    return bits;
}

// A tile of keys in registers. Where a factor is a Tile of floats, a 16-bit `Held`, which is the
// keys' own type, takes half as many.
template <typename Factor, typename Held>
struct HeldTile {
    Held e[8];

    void set(Tile x) thread {
        UNROLL for (int i = 0; i < 8; ++i) {
            e[i] = as_type<Held>(ushort(rounded_pair(Held(0), x.e[i], 0.0f)));
        }
    }
    Tile get() const thread {
        Tile x;
        UNROLL for (int i = 0; i < 8; ++i) x.e[i] = to_float(e[i]);
        return x;
    }
};

template <typename Factor>
struct HeldTile<Factor, float> {
    Factor factor;

    void set(Factor x) thread { factor = x; }
    Factor get() const thread { return factor; }
};

template <typename T, typename Held, bool Matrix, int Steps, int KeyTiles>
struct HeldKeys {
    HeldTile<typename Tiles<T, Matrix>::Factor, Held> factors[KeyTiles][Steps];
};

// Lane l of a SIMD group finds its keys l, l + 32 and so on, and stores their scores.
#define OWN_KEYS(key_tiles) (((key_tiles) + 1) / 2)

inline long shuffled(long x, int lane) {
    const uint low = simd_shuffle(uint(x), ushort(lane));
    return long((ulong(simd_shuffle(uint(x >> 32), ushort(lane))) << 32) | ulong(low));
}

// Loads this SIMD group's keys through its own share of the stage. If the registers allow, every
// load is issued before the first is used.
template <typename T, typename Held, bool Matrix, int Steps, int KeyTiles, bool Direct>
inline void hold_keys(constant IndexerParams &p, const device uchar *keys,
                      thread const long *positions, Tiles<T, Matrix> tiles,
                      threadgroup IndexerMemory &memory,
                      thread HeldKeys<T, Held, Matrix, Steps, KeyTiles> &held, Place at) {
    constexpr int slices = (HEAD_UNITS(T, Steps) + SLICE_UNITS - 1) / SLICE_UNITS;
    constexpr int slice_steps = SLICE_UNITS / int(sizeof(T)), pitch = SLICE_UNITS + 1;
    const int row = int(at.lane) / SLICE_UNITS, unit = int(at.lane) % SLICE_UNITS;
    static_assert(sizeof(Held) == 4 || KeyTiles == 1, "only the first tile loads");
    constexpr int ahead = sizeof(Held) == 4 ? slices : 1;
    uint4 units[KeyTiles * 4][ahead];
    threadgroup uint4 *mine = memory.stage + at.simd * (TILE * pitch);
    UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
        UNROLL for (int step = 0; step < Steps; ++step) {
            const bool loading = tile == 0 && step % (ahead * slice_steps) == 0;
            UNROLL for (int i = 0; loading && i < KeyTiles * 4; ++i) {
                const long position = shuffled(positions[i / 8], 4 * (i % 8) + row);
                UNROLL for (int n = 0; n < ahead; ++n) {
                    const int first = (step / slice_steps + n) * SLICE_UNITS;
                    units[i][n] = load_unit<T, Direct>(keys, p.keys.dtype, position, first + unit,
                                                       position < 0 ? 0 : p.dim);
                }
            }
            if (step % slice_steps == 0) {
                simdgroup_barrier(mem_flags::mem_threadgroup);
                UNROLL for (int i = 0; i < 4; ++i) {
                    mine[(4 * i + row) * pitch + unit] =
                        units[4 * tile + i][step / slice_steps % ahead];
                }
                simdgroup_barrier(mem_flags::mem_threadgroup);
            }
            held.factors[tile][step].set(tiles.left(
                (const threadgroup T *)mine + step % slice_steps * TILE, pitch * PER_UNIT(T)));
        }
    }
}

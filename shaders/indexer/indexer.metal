// The indexer's scores: sum over heads of weight * max(0, q . key).
//
// Each SIMD group keeps a few tiles of keys in registers, while the threadgroup streams the heads
// of its queries past them through threadgroup memory. Products never leave the registers.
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

template <typename T, bool Matrix, int Steps, int KeyTiles>
struct HeldKeys {
    typename Tiles<T, Matrix>::Factor factors[KeyTiles][Steps];
};

// Lane l of a SIMD group finds its keys l, l + 32 and so on, and stores their scores.
#define OWN_KEYS(key_tiles) (((key_tiles) + 1) / 2)

inline long shuffled(long x, int lane) {
    const uint low = simd_shuffle(uint(x), ushort(lane));
    return long((ulong(simd_shuffle(uint(x >> 32), ushort(lane))) << 32) | ulong(low));
}

// Loads this SIMD group's keys through its own share of the stage. Every load is issued before the
// first is used.
template <typename T, bool Matrix, int Steps, int KeyTiles, bool Direct>
inline void hold_keys(constant IndexerParams &p, const device uchar *keys,
                      thread const long *positions, Tiles<T, Matrix> tiles,
                      threadgroup IndexerMemory &memory,
                      thread HeldKeys<T, Matrix, Steps, KeyTiles> &held, Place at) {
    constexpr int slices = (HEAD_UNITS(T, Steps) + SLICE_UNITS - 1) / SLICE_UNITS;
    constexpr int slice_steps = SLICE_UNITS / int(sizeof(T)), pitch = SLICE_UNITS + 1;
    const int row = int(at.lane) / SLICE_UNITS, unit = int(at.lane) % SLICE_UNITS;
    uint4 units[KeyTiles * 4][slices];
    UNROLL for (int i = 0; i < KeyTiles * 4; ++i) {
        const long position = shuffled(positions[i / 8], 4 * (i % 8) + row);
        UNROLL for (int slice = 0; slice < slices; ++slice) {
            units[i][slice] = load_unit<T, Direct>(
                keys, p.keys.dtype, position, slice * SLICE_UNITS + unit, position < 0 ? 0 : p.dim);
        }
    }
    threadgroup uint4 *mine = memory.stage + at.simd * (TILE * pitch);
    UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
        UNROLL for (int step = 0; step < Steps; ++step) {
            if (step % slice_steps == 0) {
                simdgroup_barrier(mem_flags::mem_threadgroup);
                UNROLL for (int i = 0; i < 4; ++i) {
                    mine[(4 * i + row) * pitch + unit] = units[4 * tile + i][step / slice_steps];
                }
                simdgroup_barrier(mem_flags::mem_threadgroup);
            }
            held.factors[tile][step] = tiles.left(
                (const threadgroup T *)mine + step % slice_steps * TILE, pitch * PER_UNIT(T));
        }
    }
}

// A thread's share of some heads of one query, on its way to the stage.
template <typename T, int Steps, int Threads>
struct HeadShare {
    uint4 units[(STAGE_HEADS(T, Steps) * HEAD_UNITS(T, Steps) + Threads - 1) / Threads];
    uint weight; // as stored, since converting it would wait for the load
};

// The planner keeps these strides within 32 bits, which saves most of the address arithmetic.
inline long along(constant Operand &array, int axis, int index) {
    return long(ulong(uint(array.stride[axis])) * uint(index));
}

// Spare heads repeat the last with a weight of zero. Zeros would make NaN of an infinite key.
template <typename T, int Steps, bool Direct, int Threads>
inline void fetch_heads(constant IndexerParams &p, const device uchar *q,
                        const device uchar *weights, int query, int first_head,
                        thread HeadShare<T, Steps, Threads> &share, Place at) {
    constexpr int width = HEAD_UNITS(T, Steps), total = STAGE_HEADS(T, Steps) * width;
    const long start = at.group.z * p.q.stride[0] + along(p.q, 1, query);
    UNROLL for (int i = 0; i * Threads < total; ++i) {
        const uint unit = uint(i * Threads) + at.index;
        const int head = min(first_head + int(unit / uint(width)), p.heads - 1);
        share.units[i] = load_unit<T, Direct>(q, p.q.dtype, start + along(p.q, 2, head),
                                              int(unit % uint(width)), p.dim);
    }
    const int head = first_head + int(at.index);
    share.weight = 0u;
    if (at.index < uint(STAGE_HEADS(T, Steps)) && head < p.heads) {
        const long index = at.group.z * p.weights.stride[0] + along(p.weights, 1, query) +
                           along(p.weights, 2, head);
        if (p.weights.dtype == FLOAT32)
            share.weight = ((const device uint *)weights)[index];
        else
            share.weight = ((const device ushort *)weights)[index];
    }
}

inline float widened(uint bits, int dtype) {
    if (dtype == FLOAT32)
        return as_type<float>(bits);
    return dtype == FLOAT16 ? float(as_type<half>(ushort(bits))) : to_float(bf16(bits));
}

template <typename T, int Steps, int Threads>
inline void stage_heads(constant IndexerParams &p, thread const HeadShare<T, Steps, Threads> &share,
                        threadgroup IndexerMemory &memory, Place at) {
    constexpr int width = HEAD_UNITS(T, Steps), total = STAGE_HEADS(T, Steps) * width;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int i = 0; i * Threads < total; ++i) {
        const uint unit = uint(i * Threads) + at.index;
        if (unit < uint(total))
            memory.stage[unit + unit / uint(width)] = share.units[i];
    }
    if (at.index < uint(STAGE_HEADS(T, Steps)))
        memory.weights[at.index] = widened(share.weight, p.weights.dtype);
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Adds a tile of staged heads to the totals, whose rows are keys.
template <typename T, bool Matrix, int Steps, int KeyTiles>
inline void add_heads(thread const HeldKeys<T, Matrix, Steps, KeyTiles> &held, int head,
                      Tiles<T, Matrix> tiles, threadgroup IndexerMemory &memory,
                      thread Tile *totals) {
    constexpr int pitch = (HEAD_UNITS(T, Steps) + 1) * PER_UNIT(T);
    Tile products[KeyTiles];
    UNROLL for (int tile = 0; tile < KeyTiles; ++tile) products[tile] = zero_tile();
    UNROLL for (int step = 0; step < Steps; ++step) {
        const typename Tiles<T, Matrix>::Factor factor = tiles.right_transposed(
            (const threadgroup T *)memory.stage + head * pitch + step * TILE, pitch);
        UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
            tiles.multiply_add(products[tile], held.factors[tile][step], factor);
        }
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        const float weight = memory.weights[head + tiles.column(i)];
        UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
            totals[tile].e[i % 4] =
                fma(weight, tile_rectified(products[tile].e[i]), totals[tile].e[i % 4]);
        }
    }
}

// Returns the sums of the totals' rows. A barrier must come between two calls.
template <typename T, bool Matrix, int KeyTiles>
inline const threadgroup float *key_sums(thread const Tile *totals, Tiles<T, Matrix> tiles,
                                         threadgroup IndexerMemory &memory, Place at) {
    threadgroup float *mine = memory.sums + at.simd * uint(KeyTiles * TILE);
    UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
        const Tile sums = tiles.row_sums(totals[tile]);
        UNROLL for (int i = 0; i < 4; ++i) {
            if (tiles.column(i) == 0)
                mine[tile * TILE + tiles.row(i)] = sums.e[i];
        }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    return mine;
}

// The grid is [key groups, query groups, batch]. D is at most 16 * Steps, and there is a head.
template <typename T, bool Matrix, int Steps, int KeyTiles, bool Direct, int Threads>
KERNEL void indexer_scores(constant IndexerParams &p, const device uchar *q,
                           const device uchar *keys, const device uchar *weights,
                           const device int *start_pos, const device int *page_table,
                           device float *result, threadgroup IndexerMemory &memory, Place at) {
    constexpr int span = Threads / 32 * KeyTiles * TILE, stage = STAGE_HEADS(T, Steps);
    // With few SIMD groups to a core, one tile's products must overlap the other's sums.
    constexpr int stride = KeyTiles == 4 ? stage : TILE;
    const int start = start_of(p, start_pos, at);
    const int first_query = int(at.group.y) * p.group_queries;
    const int end_query = min(first_query + p.group_queries, p.queries);
    const int most_visible = visible_keys(p, start, end_query - 1);
    Tiles<T, Matrix> tiles;
    tiles.start(memory.probe, at);

    const uint end = uint(p.selecting ? most_visible : p.length);
    for (uint next = at.group.x * uint(span); next < end; next += uint(p.key_groups * span)) {
        const int key = int(next + at.simd * uint(KeyTiles * TILE) + at.lane);
        const int left = at.lane < uint(KeyTiles * TILE) ? p.length - key : 0;
        int query = first_query;
        for (; query < end_query && visible_keys(p, start, query) <= int(next); ++query) {
            UNROLL for (int i = 0; i < 32 * OWN_KEYS(KeyTiles); i += 32) {
                if (i < left && !p.selecting)
                    store_score(p, result, query, key + i, false, 0.0f, at);
            }
        }
        if (query == end_query)
            continue;

        long positions[OWN_KEYS(KeyTiles)];
        UNROLL for (int i = 0; i < 32 * OWN_KEYS(KeyTiles); i += 32) {
            const bool wanted = i < left && key + i < most_visible;
            positions[i / 32] = wanted ? key_position(p, page_table, key + i, at) : -1;
        }
        HeadShare<T, Steps, Threads> share;
        fetch_heads<T, Steps, Direct>(p, q, weights, query, 0, share, at);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        HeldKeys<T, Matrix, Steps, KeyTiles> held;
        hold_keys<T, Matrix, Steps, KeyTiles, Direct>(p, keys, positions, tiles, memory, held, at);

        for (; query < end_query; ++query) {
            Tile totals[KeyTiles];
            UNROLL for (int tile = 0; tile < KeyTiles; ++tile) totals[tile] = zero_tile();
            for (int head = 0; head < p.heads; head += stage) {
                stage_heads(p, share, memory, at);
                const bool more = head + stage < p.heads;
                if (more || query + 1 < end_query)
                    fetch_heads<T, Steps, Direct>(p, q, weights, more ? query : query + 1,
                                                  more ? head + stage : 0, share, at);
                ROLLED for (int first = 0; first < min(stage, p.heads - head); first += stride) {
                    UNROLL for (int i = 0; i < stride; i += TILE) {
                        add_heads(held, first + i, tiles, memory, totals);
                    }
                }
            }
            const threadgroup float *sums =
                key_sums<T, Matrix, KeyTiles>(totals, tiles, memory, at);
            const int visible = visible_keys(p, start, query);
            UNROLL for (int i = 0; i < 32 * OWN_KEYS(KeyTiles); i += 32) {
                if (i < left)
                    store_score(p, result, query, key + i,
                                positions[i / 32] >= 0 && key + i < visible, sums[int(at.lane) + i],
                                at);
            }
        }
    }
}

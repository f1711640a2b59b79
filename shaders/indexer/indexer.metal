// The indexer's scores: sum over heads of weight * max(0, q . key).
//
// Each SIMD group keeps a few tiles of keys in registers, while the threadgroup streams the heads
// of its queries past them through threadgroup memory. Products never leave the registers.
#include "indexer_held.h"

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
        memory.weights[at.index] = from_bits(share.weight, p.weights.dtype);
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Adds a tile of staged heads to the totals, whose rows are keys.
template <typename T, typename Held, bool Matrix, int Steps, int KeyTiles>
inline void add_heads(thread const HeldKeys<T, Held, Matrix, Steps, KeyTiles> &held, int head,
                      Tiles<T, Matrix> tiles, threadgroup IndexerMemory &memory,
                      thread Tile *totals) {
    constexpr int pitch = (HEAD_UNITS(T, Steps) + 1) * PER_UNIT(T);
    Tile products[KeyTiles];
    UNROLL for (int tile = 0; tile < KeyTiles; ++tile) products[tile] = zero_tile();
    UNROLL for (int step = 0; step < Steps; ++step) {
        const typename Tiles<T, Matrix>::Factor factor = tiles.right_transposed(
            (const threadgroup T *)memory.stage + head * pitch + step * TILE, pitch);
        UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
            tiles.multiply_add(products[tile], held.factors[tile][step].get(), factor);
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

// Scores the threadgroup's keys for some queries of one sequence.
template <typename T, typename Held, bool Matrix, int Steps, int KeyTiles, bool Direct, int Threads>
inline void score_queries(constant IndexerParams &p, const device uchar *q,
                          const device uchar *keys, const device uchar *weights,
                          const device int *page_table, Source source, int first_query,
                          int end_query, Tiles<T, Matrix> tiles, device float *result,
                          threadgroup IndexerMemory &memory, Place at) {
    constexpr int span = Threads / 32 * KeyTiles * TILE, stage = STAGE_HEADS(T, Steps);
    // With few SIMD groups to a core, one tile's products must overlap the other's sums.
    constexpr int stride = KeyTiles == 4 ? stage : TILE;
    const int start = source.start, most_visible = visible_keys(p, start, end_query - 1);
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
            positions[i / 32] = wanted ? key_position(p, page_table, source.slot, key + i) : -1;
        }
        HeadShare<T, Steps, Threads> share;
        fetch_heads<T, Steps, Direct>(p, q, weights, query, 0, share, at);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        HeldKeys<T, Held, Matrix, Steps, KeyTiles> held;
        hold_keys<T, Held, Matrix, Steps, KeyTiles, Direct>(p, keys, positions, tiles, memory, held,
                                                            at);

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

// The grid is [key groups, query groups, batch]. D is at most 16 * Steps, there is a head, and a
// group has at most 32 queries.
template <typename T, typename Held, bool Matrix, int Steps, int KeyTiles, bool Direct, int Threads>
KERNEL void indexer_scores(constant IndexerParams &p, const device uchar *q,
                           const device uchar *keys, const device uchar *weights,
                           const device int *start_pos, const device int *sources,
                           const device int *page_table, device float *result,
                           threadgroup IndexerMemory &memory, Place at) {
    Tiles<T, Matrix> tiles;
    tiles.start(memory.probe, at);
    const int last = min((int(at.group.y) + 1) * p.group_queries, p.queries) - 1;
    ROLLED for (int first = int(at.group.y) * p.group_queries, end; first <= last; first = end) {
        const Source source = source_of(p, start_pos, sources, first, at);
        end = last + 1;
        if (p.sources.present) {
            const int query = min(first + int(at.lane), last);
            const Source other = source_of(p, start_pos, sources, query, at);
            end = simd_min(other.start == source.start && other.slot == source.slot ? end : query);
        }
        score_queries<T, Held, Matrix, Steps, KeyTiles, Direct, Threads>(
            p, q, keys, weights, page_table, source, first, end, tiles, result, memory, at);
    }
}

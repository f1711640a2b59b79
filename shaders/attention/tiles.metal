// Attends with many rows on the matrix units, after Dao et al.'s FlashAttention.
//
// A SIMD group holds `Steps` tiles of 16 rows' queries, and as many of their sums. A head of 256 is
// too much for one, so `Width` of them share the rows, and their scores meet in threadgroup memory.
// There, a few threads take the softmax of each row.
#include "splits.h"

#define THREADS 128
#define KEY_TILES (STAGE_KEYS / TILE)
// Rows are padded by 16 bytes, against bank conflicts.
#define SCORE_PITCH (STAGE_KEYS + 4)
#define WEIGHT_PITCH (STAGE_KEYS + 8)

template <int Steps, int Width>
struct TilesMemory {
    // The queries, and then keys and values in turn.
    uint4 stage[(Width == 1 ? 4 * TILE : STAGE_KEYS) * (2 * Steps * Width + 1)];
    float4 scores[4][TILE * SCORE_PITCH / 4];
    uint4 weights[4 / Width * TILE * WEIGHT_PITCH / 8];
    float kept[4 / Width * TILE]; // what the sums so far are to be multiplied by
    TileProbe probe;
};

// Puts the queries in the stage, as T. The rest of the stage may hold anything, since each row of a
// product depends only on that row of its left factor.
template <typename T, int Steps, int Width>
inline void stage_queries(constant AttentionParams &p, const device uchar *q,
                          const device uchar *q_norm, float4 frequencies, Work work,
                          device float *queries, threadgroup TilesMemory<Steps, Width> &memory,
                          Place at) {
    constexpr int dim = TILE * Steps * Width;
    const int share = (work.rows + 3) >> 2, first = int(at.simd) * share;
    const Head gains = load_head(p, q_norm, p.q_norm, 0, p.apart, at);
    Head next = load_query(p, q, work, first, at);
    Rotation by = {float4(0.0f), float4(0.0f)};
    ROLLED for (int row = first, turned_to = -1; row < min(first + share, work.rows); ++row) {
        Head query = next;
        next = load_query(p, q, work, row + 1, at);
        const int i = token_of(p, work, row);
        if (i != turned_to)
            by = rotation_at(p, frequencies, work.chunk.start + i);
        turned_to = i;
        query = query_of(p, query, gains, by, p.key_cache.dtype, work, row, queries, at);
        threadgroup ushort *to = (threadgroup ushort *)memory.stage + row * (dim + 8);
        UNROLL for (int n = 0; n < 8; ++n, query = shifted(query, 0.0f)) {
            const int element = element_of(n, p.apart, at);
            if (element < dim)
                to[element] = ushort(rounded_pair(T(0), query.low.x, 0.0f));
        }
    }
}

// A thread's share of STAGE_KEYS heads of `Units` units each. With `Ahead` it waits in registers,
// and otherwise it is loaded when it is wanted.
template <int Units, bool Ahead>
struct Share {
    uint4 held[Ahead ? Units / 4 : 1];

    // `origin` is where the head of this lane's key starts, or -1. What is missing, a key or the
    // end of a head, is read from elsewhere in the cache: it meets only zeros, and saves a branch.
    static uint4 load(constant AttentionParams &p, const device uchar *cache, int origin, int n,
                      Place at) {
        const int first =
            simd_shuffle(max(origin, 0), ushort(n * THREADS / Units + at.index / Units));
        const uint unit = uint(first) + min(at.index % Units, uint(p.dim) / 8u - 1u);
        return ((const device uint4 *)cache)[unit];
    }
    void fetch(constant AttentionParams &p, const device uchar *cache, int origin, Place at)
        thread {
        UNROLL for (int n = 0; Ahead && n < Units / 4; ++n) held[n] = load(p, cache, origin, n, at);
    }
    uint4 unit(constant AttentionParams &p, const device uchar *cache, int origin, int n,
               Place at) const thread {
        return Ahead ? held[Ahead ? n : 0] : load(p, cache, origin, n, at);
    }
    static uint place(int n, Place at) {
        return uint(n * THREADS) + at.index + (uint(n * THREADS) + at.index) / Units;
    }
};

// Whether a unit holds an infinity or a NaN: adding 1 to its exponent carries into the sign.
inline bool spoilt(uint4 unit, int dtype) {
    const uint exponents = dtype == FLOAT16 ? 0x7c007c00u : 0x7f807f80u;
    const uint4 sums = (unit & exponents) + (0x80008000u - exponents);
    return ((sums.x | sums.y | sums.z | sums.w) & 0x80008000u) != 0u;
}

// One row's running softmax, of which a thread has some of the keys.
struct Softmax {
    Keys seen;
    float top, total;
};

// Turns the scores of the keys from `first` on into weights. Bit i of `present` is key i's.
template <typename T, int Steps, int Width>
inline void weigh(thread Softmax &softmax, int first, uint present,
                  threadgroup TilesMemory<Steps, Width> &memory, Place at) {
    constexpr int quads = 4 / Width;
    const int row = int(at.index) / (2 * Width), column = int(at.index) % (2 * Width) * 4 * quads;
    float4 scores[quads];
    float top = softmax.top;
    UNROLL for (int n = 0; n < quads; ++n) {
        const int from = (row % TILE * SCORE_PITCH + column) / 4 + n;
        scores[n] = memory.scores[row / TILE * Width][from];
        UNROLL for (int part = 1; part < Width; ++part) {
            scores[n] += memory.scores[row / TILE * Width + part][from];
        }
        UNROLL for (int i = 0; i < 4; ++i) {
            const int key = column + 4 * n + i;
            if (first + key < softmax.seen.begin || first + key >= softmax.seen.end ||
                (present >> key & 1u) == 0u)
                scores[n][i] = -INFINITY;
            top = max(top, scores[n][i]);
        }
    }
    UNROLL for (int distance = 1; distance <= Width; distance *= 2) {
        top = max(top, simd_shuffle_xor(top, ushort(distance)));
    }
    const float kept = exp2(softmax.top - top);
    softmax.top = top;
    softmax.total *= kept;
    if (column == 0)
        memory.kept[row] = kept;
    threadgroup uint2 *to = (threadgroup uint2 *)memory.weights + (row * WEIGHT_PITCH + column) / 4;
    UNROLL for (int n = 0; n < quads; ++n) {
        const float4 x = exp2(scores[n] - top);
        softmax.total += (x.x + x.y) + (x.z + x.w);
        to[n] = uint2(rounded_pair(T(0), x.x, x.y), rounded_pair(T(0), x.z, x.w));
    }
}

inline int origin_at(constant AttentionParams &p, const device int *page_table, Work work,
                     int first, Place at) {
    const Cell cell = cell_at(p, page_table, work.chunk, first + int(at.lane), work.keys.end);
    return cell.page < 0 ? -1 : unit_at(p, cell, work.kv_head);
}

// Both caches are of T, with strides in units. 16 * Steps * Width is the pitch.
template <typename T, int Steps, int Width, bool Ahead>
KERNEL void
attention_tiles(constant AttentionParams &p, const device uchar *q, const device uchar *key_cache,
                const device uchar *value_cache, const device float *frequencies,
                const device uchar *q_norm, const device int *start_pos,
                const device int *page_table, const device int *offsets, const device int *lengths,
                const device int *slots, device float *queries, device float *sums,
                device float *stats, threadgroup TilesMemory<Steps, Width> &memory, Place at) {
    constexpr int dim = TILE * Steps * Width, pitch = dim + 8;
    typedef Share<dim / 8, Ahead> Heads;
    typedef typename Tiles<T, true>::Factor Factor;
    const float4 own_frequencies = load_frequencies(p, frequencies, at);
    const Chunk chunk =
        chunk_at(p, start_pos, offsets, lengths, slots, int(at.group.x), int(at.lane));
    const Work work = work_at(p, chunk, 4 / Width * TILE, at);
    if (work.rows <= 0)
        return;

    int origin = origin_at(p, page_table, work, work.keys.begin, at);
    Heads keys, values;
    keys.fetch(p, key_cache, origin, at);
    values.fetch(p, value_cache, origin, at);
    stage_queries<T, Steps, Width>(p, q, q_norm, own_frequencies, work, queries, memory, at);
    Tiles<T, true> tiles;
    tiles.start(memory.probe, at);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int own_row = int(at.simd) / Width * TILE;
    const int own_column = int(at.simd) % Width * dim / Width;
    const bool working = own_row < work.rows;
    const threadgroup T *stage = (const threadgroup T *)memory.stage + own_column;
    Factor held[Steps];
    Tile totals[Steps];
    UNROLL for (int step = 0; step < Steps; ++step) {
        held[step] = tiles.left(stage + own_row * pitch + step * TILE, pitch);
        totals[step] = zero_tile();
    }
    const int row = int(at.index) / (2 * Width), stride = p.splits * STAGE_KEYS;
    Softmax softmax = {visible_keys(p, chunk, token_of(p, work, row)), NO_SCORE, 0.0f};
    const Keys shared = {visible_keys(p, chunk, token_of(p, work, work.rows)).begin,
                         visible_keys(p, chunk, token_of(p, work, 0)).end};

    ROLLED for (int first = work.keys.begin; first < work.keys.end; first += stride) {
        const uint present = simd_sum(origin >= 0 ? 1u << at.lane : 0u);
        // A value that is not finite would reach the rows that do not see it, as 0 times itself.
        // So where there may be such rows, it is taken out, and its key is made NaN instead.
        const bool edge = first < shared.begin || first + STAGE_KEYS > shared.end || present != ~0u;
        const int following = origin_at(p, page_table, work, first + stride, at);
        uint dropped = 0u;
        if (edge) {
            UNROLL for (int n = 0; n < dim / 32; ++n) {
                const uint4 unit = values.unit(p, value_cache, origin, n, at);
                dropped |= uint(spoilt(unit, p.value_cache.dtype)) << n;
            }
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL for (int n = 0; n < dim / 32; ++n) {
            uint4 unit = keys.unit(p, key_cache, origin, n, at);
            unit.x = (dropped >> n & 1u) != 0u ? ~0u : unit.x;
            memory.stage[Heads::place(n, at)] = unit;
        }
        keys.fetch(p, key_cache, following, at);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        if (working) {
            threadgroup float *to = (threadgroup float *)memory.scores[at.simd];
            UNROLL for (int tile = 0; tile < KEY_TILES; ++tile) {
                Tile scores = zero_tile();
                UNROLL for (int step = 0; step < Steps; ++step) {
                    const threadgroup T *from = stage + (tile * pitch + step) * TILE;
                    tiles.multiply_add(scores, held[step], tiles.right_transposed(from, pitch));
                }
                UNROLL for (int i = 0; i < 8; ++i) {
                    to[tiles.row(i) * SCORE_PITCH + tile * TILE + tiles.column(i)] = scores.e[i];
                }
            }
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL for (int n = 0; n < dim / 32; ++n) {
            const uint4 unit = values.unit(p, value_cache, origin, n, at);
            memory.stage[Heads::place(n, at)] = (dropped >> n & 1u) != 0u ? uint4(0u) : unit;
        }
        values.fetch(p, value_cache, following, at);
        if (working)
            weigh<T, Steps, Width>(softmax, first, present, memory, at);
        origin = following;
        threadgroup_barrier(mem_flags::mem_threadgroup);

        if (working) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const float kept = memory.kept[own_row + tiles.row(i)];
                UNROLL for (int step = 0; step < Steps; ++step) totals[step].e[i] *= kept;
            }
            UNROLL for (int tile = 0; tile < KEY_TILES; ++tile) {
                const Factor weights = tiles.left((const threadgroup T *)memory.weights +
                                                      own_row * WEIGHT_PITCH + tile * TILE,
                                                  WEIGHT_PITCH);
                UNROLL for (int step = 0; step < Steps; ++step) {
                    const threadgroup T *from = stage + (tile * pitch + step) * TILE;
                    tiles.multiply_add(totals[step], weights, tiles.right(from, pitch));
                }
            }
        }
    }

    UNROLL for (int i = 0; i < 8; ++i) {
        const int r = own_row + tiles.row(i);
        if (r < work.rows) {
            device float *to = sums + partial_at(p, work, r, at) * dim + own_column;
            UNROLL for (int step = 0; step < Steps; ++step) {
                to[step * TILE + tiles.column(i)] = totals[step].e[i];
            }
        }
    }
    UNROLL for (int distance = 1; distance <= Width; distance *= 2) {
        softmax.total += simd_shuffle_xor(softmax.total, ushort(distance));
    }
    if (row < work.rows && at.index % uint(2 * Width) == 0u)
        ((device float2 *)stats)[partial_at(p, work, row, at)] = float2(softmax.top, softmax.total);
}

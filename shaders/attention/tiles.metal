// Attends with many rows on the matrix units, after Dao et al.'s FlashAttention-2.
//
// A SIMD group has `RowTiles` tiles of 16 rows, with `Steps` tiles of sums for each, and takes the
// online softmax in registers. Where a head is too much for one, `Width` of them share the rows,
// and their parts of the scores meet in threadgroup memory.
#include "stage.h"

// A row's top may lag this far behind its highest score, so that sums are seldom rescaled, as in
// FlashAttention-4. Weights then reach 2^8, which float16 holds.
#define SLACK 8.0f

#define ROWS (Simds / Width * RowTiles * TILE)
#define KEYS (KeyTiles * TILE)
#define UNITS (2 * Steps * Width) // of a head

template <int Steps, int Width, int RowTiles, int KeyTiles, int Simds, int Stages, bool Held>
struct TilesMemory {
    // Keys and values: side by side with two stages, and in turn with one. The queries follow them,
    // unless they are `Held` in registers, and only pass through first.
    enum { HEADS = Held ? (ROWS > Stages * KEYS ? ROWS : Stages * KEYS) : ROWS + Stages * KEYS };
    uint4 stage[HEADS * (UNITS + 1)];
    float4 scores[Width > 1 ? Simds * 64 * RowTiles * KeyTiles : 1];
    TileProbe probe;
};

// The online softmax of a lane's rows of a tile. Element i belongs to row `slot(i)`.
template <typename T>
struct Softmax {
    enum { STEP = Tiles<T, true>::PAIRED ? 2 : 1 }; // from one slot to the next
    float top[4], total[4];

    static int slot(int i) { return i & (4 - STEP); }

    // Raises the tops that the scores have left behind, and scales the sums to match.
    template <int KeyTiles, int Steps>
    void follow(Tiles<T, true> tiles, thread const Tile *scores, thread Tile *sums) thread {
        Tile most;
        bool rising = false;
        UNROLL for (int i = 0; i < 8; ++i) most.e[i] = NO_SCORE;
        UNROLL for (int n = 0; n < 8 * KeyTiles; ++n) {
            most.e[slot(n)] = max(most.e[slot(n)], scores[n / 8].e[n % 8]);
        }
        UNROLL for (int i = 0; i < 4; i += STEP) rising = rising || most.e[i] > top[i] + SLACK;
        if (!simd_any(rising))
            return;
        most = tiles.row_maxima(most);
        float kept[4];
        UNROLL for (int i = 0; i < 4; i += STEP) {
            const float raised = most.e[i] > top[i] + SLACK ? most.e[i] : top[i];
            kept[i] = exp2(top[i] - raised);
            top[i] = raised;
            total[i] *= kept[i];
        }
        UNROLL for (int n = 0; n < 8 * Steps; ++n) sums[n / 8].e[n % 8] *= kept[slot(n)];
    }

    Tile weights(Tile scores) thread {
        UNROLL for (int i = 0; i < 8; ++i) {
            scores.e[i] = exp2(scores.e[i] - top[slot(i)]);
            total[slot(i)] += scores.e[i];
        }
        return scores;
    }
};

// Gives -inf to the keys from `first` on that are missing, or that a row does not see.
template <typename T, int KeyTiles>
inline void hide(constant AttentionParams &p, Tiles<T, true> tiles, Work work, int first_row,
                 int first, uint present, thread Tile *scores) {
    Keys seen[4];
    UNROLL for (int i = 0; i < 4; i += Softmax<T>::STEP) {
        seen[i] = keys_of(p, work, first_row + tiles.row(i));
    }
    UNROLL for (int n = 0; n < 8 * KeyTiles; ++n) {
        const Keys own = seen[Softmax<T>::slot(n)];
        const int key = n / 8 * TILE + tiles.column(n % 8);
        const bool shown = (first + key >= own.begin) & (first + key < own.end) & (present >> key);
        scores[n / 8].e[n % 8] = shown ? scores[n / 8].e[n % 8] : -INFINITY;
    }
}

// Writes 16 rows' sums from `column` on: to y if `direct`, and otherwise as a partial result.
template <typename T, int Steps>
inline void write_rows(constant AttentionParams &p, Tiles<T, true> tiles, Work work, int first_row,
                       int column, Softmax<T> softmax, thread Tile *own, const device uchar *gate,
                       const device uchar *sinks, device float *sums, device float *stats,
                       Place at) {
    constexpr int count = Softmax<T>::STEP; // neighbours, which are stored together
    Tile totals = zero_tile();
    UNROLL for (int i = 0; i < 4; i += count) totals.e[i] = softmax.total[i];
    totals = tiles.row_sums(totals);
    UNROLL for (int i = 0; i < 4; i += count) {
        const int row = first_row + tiles.row(i), head = head_of(p, work, row);
        const int token = work.span.token + token_of(p, work, row);
        if (row >= work.rows)
            continue;
        const int partial = partial_of(p, work, row, int(at.group.z)),
                  first = column + tiles.column(i);
        const long start = p.direct ? head_at(p.y, work.span.row, token, head) : partial * p.pitch;
        const device float *gates =
            (const device float *)gate + head_at(p.gate, work.span.row, token, head) + first;
        float factor = 1.0f;
        if (p.direct && totals.e[i] != 0.0f)
            factor = fast::divide(1.0f, with_sink(p, sinks, head, softmax.top[i], totals.e[i]));
        if (!p.direct && first == 0)
            ((device float2 *)stats)[partial] = float2(softmax.top[i], totals.e[i]);
        if (p.direct && p.gate.present) {
            UNROLL for (int n = 0; n < 2 * Steps * count; ++n) {
                const int block = n / count;
                own[block / 2].e[i + block % 2 * 4 + n % count] *=
                    opening(gates[8 * block + n % count]);
            }
        }
        UNROLL for (int block = 0; block < 2 * Steps; ++block) {
            float2 x = float2(0.0f);
            UNROLL for (int n = 0; n < count; ++n) {
                x[n] = own[block / 2].e[i + block % 2 * 4 + n] * factor;
            }
            if (count == 2)
                *(device float2 *)(sums + start + first + 8 * block) = x;
            else
                sums[start + first + 8 * block] = x.x;
        }
    }
}

// Both caches are of T, with strides in units, and 16 * Steps * Width is the pitch. If `direct`,
// `sums` is y. With `Ahead`, the next keys and values wait in registers during a stage's products.
template <typename T, int Steps, int Width, int RowTiles, int KeyTiles, int Simds, int Stages,
          bool Held, bool Ahead, int Dim>
KERNEL void attention_tiles(
    constant AttentionParams &p, const device uchar *queries, const device uchar *key_cache,
    const device uchar *value_cache, const device uchar *gate, const device uchar *sinks,
    const device int *start_pos, const device int *page_table, const device int *blocks,
    const device int *offsets, const device int *lengths, const device int *slots,
    device float *sums, device float *stats,
    threadgroup TilesMemory<Steps, Width, RowTiles, KeyTiles, Simds, Stages, Held> &memory,
    Place at) {
    constexpr int pitch = 8 * (UNITS + 1), value_stage = (Stages - 1) * KEYS;
    constexpr int query_stage = Held ? 0 : Stages * KEYS;
    typedef Share<KEYS, UNITS, 32 * Simds> Heads;
    typedef Share<ROWS, UNITS, 32 * Simds> Queries;
    typedef typename Tiles<T, true>::Factor Factor;
    const Work work = work_at<Dim, false>(p, start_pos, offsets, lengths, slots, at);
    if (work.rows <= 0)
        return;

    const int stride = p.splits * KEYS, own_key = int(at.lane) % KEYS;
    const int last = work.keys.end - 1; // it stands in for those after it, which no row sees
    Cell cell = cell_of(p, page_table, blocks, work, min(work.keys.begin + own_key, last));
    int query_origins[Queries::ROUNDS];
    UNROLL for (int round = 0; round < Queries::ROUNDS; ++round) {
        query_origins[round] = number_of(p, work, Queries::head(round, at)) * (DIM / 8);
    }
    Queries own_queries;
    own_queries.fetch(DIM, queries, query_origins, at);
    Origins<Heads::ROUNDS> origins = origins_of<Heads>(p, cell, work.kv_head, at);
    Heads keys, values;
    if (Ahead) {
        keys.fetch(DIM, key_cache, origins.first, at);
        values.fetch(DIM, value_cache, origins.first, at);
    }
    cell = cell_of(p, page_table, blocks, work, min(work.keys.begin + stride + own_key, last));
    own_queries.put(memory.stage + query_stage * (UNITS + 1), at);
    Tiles<T, true> tiles;
    tiles.start(memory.probe, at);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int own_row = int(at.simd) / Width * RowTiles * TILE;
    const int own_column = int(at.simd) % Width * Steps * TILE;
    const threadgroup T *stage = (const threadgroup T *)memory.stage + own_column;
    const threadgroup T *own_rows = stage + (query_stage + own_row) * pitch;
    Factor held[RowTiles][Steps];
    Tile totals[RowTiles][Steps];
    Softmax<T> softmax[RowTiles];
    UNROLL for (int r = 0; r < RowTiles; ++r) {
        UNROLL for (int step = 0; step < Steps; ++step) {
            if (Held)
                held[r][step] = tiles.left(own_rows + (r * pitch + step) * TILE, pitch);
            totals[r][step] = zero_tile();
        }
        UNROLL for (int i = 0; i < 4; ++i) {
            softmax[r].top[i] = NO_SCORE;
            softmax[r].total[i] = 0.0f;
        }
    }
    const Keys shared = {keys_of(p, work, work.rows).begin, keys_of(p, work, 0).end};
    threadgroup_barrier(mem_flags::mem_threadgroup);

    ROLLED for (int first = work.keys.begin; first < work.keys.end; first += stride) {
        const Origins<Heads::ROUNDS> next = origins_of<Heads>(p, cell, work.kv_head, at);
        cell = cell_of(p, page_table, blocks, work, min(first + 2 * stride + own_key, last));
        // A value that is not finite would reach the rows that do not see it, as 0 times itself.
        // So where there may be such rows, it is taken out, and its key is made NaN instead.
        const bool edge =
            first < shared.begin || first + KEYS > shared.end || origins.present != ~0u;
        if (!Ahead) {
            keys.fetch(DIM, key_cache, origins.first, at);
            values.fetch(DIM, value_cache, origins.first, at);
        }
        if (edge) {
            const uint dropped = values.spoilt(VALUE_DTYPE);
            keys.replace(dropped, ~0u);
            values.replace(dropped, 0u);
        }
        if (Stages == 1)
            threadgroup_barrier(mem_flags::mem_threadgroup);
        keys.put(memory.stage, at);
        if (Ahead)
            keys.fetch(DIM, key_cache, next.first, at);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        Tile scores[RowTiles][KeyTiles];
        UNROLL for (int n = 0; n < RowTiles * KeyTiles; ++n) {
            scores[n / KeyTiles][n % KeyTiles] = zero_tile();
        }
        UNROLL for (int step = 0; step < Steps; ++step) {
            UNROLL for (int r = 0; !Held && r < RowTiles; ++r) {
                held[r][step] = tiles.left(own_rows + (r * pitch + step) * TILE, pitch);
            }
            UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
                const Factor key =
                    tiles.right_transposed(stage + (tile * pitch + step) * TILE, pitch);
                UNROLL for (int r = 0; r < RowTiles; ++r) {
                    tiles.multiply_add(scores[r][tile], held[r][step], key);
                }
            }
        }
        constexpr int quads = Width > 1 ? 2 * RowTiles * KeyTiles : 0; // of scores to exchange
        UNROLL for (int n = 0; n < quads; ++n) {
            thread const float *e = scores[n / 2 / KeyTiles][n / 2 % KeyTiles].e + n % 2 * 4;
            memory.scores[(int(at.simd) * quads + n) * 32 + int(at.lane)] =
                float4(e[0], e[1], e[2], e[3]);
        }
        if (Stages == 1)
            threadgroup_barrier(mem_flags::mem_threadgroup);
        values.put(memory.stage + value_stage * (UNITS + 1), at);
        if (Ahead)
            values.fetch(DIM, value_cache, next.first, at);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        UNROLL for (int n = 0; n < quads; ++n) {
            float4 sum = float4(0.0f);
            UNROLL for (int part = 0; part < Width; ++part) {
                const int simd = int(at.simd) / Width * Width + part;
                sum += memory.scores[(simd * quads + n) * 32 + int(at.lane)];
            }
            UNROLL for (int i = 0; i < 4; ++i) {
                scores[n / 2 / KeyTiles][n / 2 % KeyTiles].e[n % 2 * 4 + i] = sum[i];
            }
        }
        UNROLL for (int r = 0; r < RowTiles; ++r) {
            if (edge)
                hide<T, KeyTiles>(p, tiles, work, own_row + r * TILE, first, origins.present,
                                  scores[r]);
            softmax[r].template follow<KeyTiles, Steps>(tiles, scores[r], totals[r]);
        }
        UNROLL for (int tile = 0; tile < KeyTiles; ++tile) {
            Factor weights[RowTiles];
            UNROLL for (int r = 0; r < RowTiles; ++r) {
                weights[r] = tiles.left(softmax[r].weights(scores[r][tile]));
            }
            UNROLL for (int step = 0; step < Steps; ++step) {
                const Factor value =
                    tiles.right(stage + (value_stage + tile * TILE) * pitch + step * TILE, pitch);
                UNROLL for (int r = 0; r < RowTiles; ++r) {
                    tiles.multiply_add(totals[r][step], weights[r], value);
                }
            }
        }
        origins = next;
    }

    UNROLL for (int r = 0; r < RowTiles; ++r) {
        write_rows<T, Steps>(p, tiles, work, own_row + r * TILE, own_column, softmax[r], totals[r],
                             gate, sinks, sums, stats, at);
    }
}

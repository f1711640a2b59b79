// The indexer: scores, a tile of queries at a time, and then their top-k.
//
// Heads lie across the lanes, so only the queries are repacked. Keys are read where they lie, one
// element at a time, and products never leave the registers.
#include "cpu/kernels/topk/select.h"
#include "indexer/params.h"

#include "topk/visible.h"

constexpr int PANEL = min(REGISTERS / 8 * LANES, 32); // heads
constexpr int PANEL_VECTORS = PANEL / LANES;
constexpr int STRIP = REGISTERS * 3 / 4 / PANEL_VECTORS; // keys, whose sums fill the registers
constexpr int BLOCK = 24; // keys that stay in the first cache beside a panel
constexpr int GROUP = 8;  // queries that stay in the second
constexpr int64_t TILE_BYTES = 16 << 20;
static_assert(BLOCK % STRIP == 0);

// Adds a panel's weighted, rectified products to each key's partial sums. The panel holds `dim`
// rows of PANEL heads, and then their weights.
MRT_INLINE void add_panel(const float *panel, const float *const *keys, int64_t dim, F32 *partial) {
    F32 products[STRIP][PANEL_VECTORS] = {};
    const float *rows[STRIP];
    MRT_UNROLL
    for (int key = 0; key < STRIP; ++key)
        rows[key] = keys[key];
    const auto step = [&](int64_t d) __attribute__((always_inline)) {
        F32 heads[PANEL_VECTORS];
        MRT_UNROLL
        for (int v = 0; v < PANEL_VECTORS; ++v)
            heads[v] = load(panel + d * PANEL + v * LANES);
        MRT_UNROLL
        for (int key = 0; key < STRIP; ++key) {
            MRT_UNROLL
            for (int v = 0; v < PANEL_VECTORS; ++v)
                products[key][v] = mul_add(heads[v], rows[key][d], products[key][v]);
        }
    };
    int64_t d = 0;
    for (; d + 4 <= dim; d += 4)
        step(d), step(d + 1), step(d + 2), step(d + 3);
    for (; d < dim; ++d)
        step(d);
    MRT_UNROLL
    for (int key = 0; key < STRIP; ++key) {
        MRT_UNROLL
        for (int v = 0; v < PANEL_VECTORS; ++v) // this max keeps a NaN product
            partial[key] = mul_add(max(F32{}, products[key][v]),
                                   load(panel + dim * PANEL + v * LANES), partial[key]);
    }
}

struct Indexer {
    const IndexerParams &p;
    const void *q;
    const char *keys;
    const void *weights;
    const int32_t *start_pos, *sources, *page_table;

    int64_t panels() const { return ceil_div(p.heads, PANEL); }
    int64_t panel_size() const { return (int64_t(p.dim) + 1) * PANEL; }
    int64_t packed_size() const { return panels() * panel_size(); }
    int64_t key_pitch() const { return round_up(p.dim, LANES); }

    // A row is one query of one sequence.
    int32_t visible(int64_t row) const {
        if (!start_pos)
            return p.length;
        const int32_t start = start_pos[position(p.start_pos, row)];
        return visible_length(start, int32_t(row % p.queries), p.ratio, p.length);
    }
    int64_t position(const Operand &array, int64_t row) const {
        return row / p.queries * array.stride[0] + row % p.queries * array.stride[1];
    }

    int64_t slot(int64_t row) const {
        return sources ? sources[position(p.sources, row)] : row / p.queries;
    }
    // Whether a row may be in one group with the row before it.
    bool continues(int64_t row) const {
        return row % p.queries % GROUP && slot(row) == slot(row - 1) &&
               visible(row) >= visible(row - 1);
    }

    // Spare heads repeat the last with a weight of zero. Zeros would make NaN of an infinite key.
    void pack(int64_t row, float *packed) const {
        const int64_t first_q = position(p.q, row), first_weight = position(p.weights, row);
        for (int64_t head = 0; head < panels() * PANEL; head += LANES) {
            float *to = packed + head / PANEL * panel_size() + head % PANEL;
            for (int64_t d = 0; d < p.dim; d += LANES) {
                F32 square[LANES];
                for (int i = 0; i < LANES; ++i) {
                    const int64_t from = min<int64_t>(head + i, p.heads - 1) * p.q.stride[2];
                    square[i] = load_any(q, p.q.dtype, first_q + from + d, p.dim - d);
                }
                transpose(square);
                for (int i = 0; i < LANES && d + i < p.dim; ++i)
                    store(to + (d + i) * PANEL, square[i]);
            }
            const int64_t step = p.weights.stride[2];
            store(to + int64_t(p.dim) * PANEL,
                  head < p.heads ? load_any(weights, p.weights.dtype, first_weight + head * step,
                                            p.heads - head, step)
                                 : F32{});
        }
    }

    // The positions in `keys` of a block's keys: -1 from `end` on, and for those without a page.
    void locate(int64_t slot, int32_t first, int32_t end, int64_t *positions) const {
        int32_t entry = first / p.page_size, row = first % p.page_size;
        for (int i = 0; i < BLOCK; ++i) {
            int64_t page = first + i < end ? slot : -1;
            if (page_table && page >= 0)
                page = page_table[page * p.page_table.stride[0] + entry * p.page_table.stride[1]];
            const bool present = page >= 0 && page < p.pool;
            positions[i] = present ? page * p.keys.stride[0] + row * p.keys.stride[1] : -1;
            if (++row == p.page_size)
                row = 0, ++entry;
        }
    }

    // A key as floats: in place, or else in `spare`.
    const float *widened(int64_t position, float *spare) const {
        if (position >= 0 && p.keys.dtype == FLOAT32 && keys)
            return reinterpret_cast<const float *>(keys) + position;
        with_dtype(p.keys.dtype, [&](auto type) {
            const auto *from = reinterpret_cast<const decltype(type) *>(keys);
            for (int64_t d = 0, dim = p.dim; d < dim; d += LANES)
                store(spare + d, position < 0 ? F32{} : load(from + position + d, dim - d));
        });
        return spare;
    }

    // One query's sums over a block. Meanwhile it fetches the keys at `upcoming`, if given.
    MRT_NOINLINE void score_block(const float *packed, const float *const *block,
                                  const int64_t *upcoming, F32 *partial) const {
        const int64_t size = float_size(p.keys.dtype), dim = p.dim, count = panels();
        const int64_t share = round_up(ceil_div(dim * size, max<int64_t>(count, 1)), 64);
        for (int key = 0; key < BLOCK; ++key)
            partial[key] = F32{};
        for (int64_t panel = 0; panel < count; ++panel) {
            const int64_t end = min((panel + 1) * share, dim * size);
            for (int strip = 0; strip < BLOCK; strip += STRIP) {
                for (int64_t byte = panel * share; upcoming && byte < end; byte += 64) {
                    MRT_UNROLL
                    for (int key = 0; key < STRIP; ++key)
                        __builtin_prefetch(
                            keys + max<int64_t>(upcoming[strip + key], 0) * size + byte, 0, 2);
                }
                add_panel(packed + panel * panel_size(), block + strip, dim, partial + strip);
            }
        }
    }

    // Scores keys begin..end for `count` rows of one sequence, as far as each row sees.
    void score(int64_t first_row, int count, const float *packed, int32_t begin, int32_t end,
               float *const *scores, float *spare) const {
        int32_t ends[GROUP];
        for (int i = 0; i < count; ++i)
            ends[i] = min(end, visible(first_row + i));
        end = ends[count - 1];
        const float dropped = p.selecting ? NOT_A_NUMBER : -INF;
        int64_t located[2][BLOCK];
        locate(slot(first_row), begin, end, located[0]);
        for (int32_t first = begin, turn = 0; first < end; first += BLOCK, turn ^= 1) {
            const int64_t *const positions = located[turn];
            const float *block[BLOCK];
            for (int key = 0; key < BLOCK; ++key)
                block[key] = widened(positions[key], spare + key * key_pitch());
            locate(slot(first_row), first + BLOCK, p.length, located[turn ^ 1]);
            for (int i = 0; i < count; ++i) {
                if (first >= ends[i])
                    continue;
                F32 partial[BLOCK];
                const bool fetch = i == count - 1 && keys;
                score_block(packed + i * packed_size(), block, fetch ? located[turn ^ 1] : nullptr,
                            partial);
                for (int key = 0; key < min(BLOCK, ends[i] - first); ++key) {
                    const float sum = reduce_sum(partial[key]);
                    const bool kept = positions[key] >= 0 && __builtin_fabsf(sum) < INF;
                    scores[i][first + key] = kept ? sum : dropped;
                }
            }
        }
    }
};

mrt_status run(Cpu cpu, const IndexerParams &p, const void *q, const char *keys,
               const void *weights, const int32_t *start_pos, const int32_t *sources,
               const int32_t *page_table, void *result) {
    const Indexer indexer{p, q, keys, weights, start_pos, sources, page_table};
    const int64_t all_rows = int64_t(p.batch) * p.queries, packed_size = indexer.packed_size();
    const int64_t pitch = p.selecting ? round_up(p.length, 32) : 0;
    const int64_t fitting = TILE_BYTES / (4 * (pitch + packed_size) + 1) / GROUP * GROUP;
    const int64_t tile_rows = min(all_rows, max<int64_t>(fitting, GROUP));
    const Selection selection(cpu, tile_rows, p.length, p.k);

    float *packed, *tile;
    char *selection_memory;
    int64_t *group_starts;
    const auto carve = [&](Arena arena) {
        packed = arena.take<float>(tile_rows * packed_size);
        tile = arena.take<float>(tile_rows * pitch);
        selection_memory = arena.take<char>(p.selecting ? selection.bytes() : 0);
        group_starts = arena.take<int64_t>(tile_rows + 1);
        return arena.size();
    };
    const Workspace workspace(carve(Arena()), cpu.threads, 4 * BLOCK * indexer.key_pitch());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    carve(Arena(workspace.shared()));

    for (int64_t base = 0; base < all_rows; base += tile_rows) {
        const int64_t rows = min(tile_rows, all_rows - base);
        const auto scores_of = [&](int64_t row) {
            return p.selecting
                       ? tile + row * pitch
                       : static_cast<float *>(result) + indexer.position(p.result, base + row);
        };
        int64_t groups = 0, longest = 0;
        for (int64_t row = 0; row < rows; ++row) {
            if (row == 0 || !indexer.continues(base + row))
                group_starts[groups++] = row;
            longest = max<int64_t>(longest, indexer.visible(base + row));
        }
        group_starts[groups] = rows;

        const int64_t hidden = p.selecting ? 0 : p.length;
        parallel(cpu.threads_for(0.3 * rows * (packed_size + hidden)), rows, [&](int64_t row, int) {
            indexer.pack(base + row, packed + row * packed_size);
            float *const scores = scores_of(row);
            for (int64_t key = indexer.visible(base + row); key < hidden; ++key)
                scores[key] = -INF;
        });

        const int threads = cpu.threads_for(double(rows) * longest * (packed_size / 40.0 + 5));
        const int64_t span = BLOCK * clamp(groups * longest / (8 * BLOCK * threads), 1, 16);
        const int64_t spans = ceil_div(longest, span);
        parallel(threads, groups * spans, [&](int64_t task, int thread) {
            const int64_t row = group_starts[task / spans], begin = task % spans * span;
            const int count = int(group_starts[task / spans + 1] - row);
            float *scores[GROUP];
            for (int i = 0; i < count; ++i)
                scores[i] = scores_of(row + i);
            indexer.score(base + row, count, packed + row * packed_size, int32_t(begin),
                          int32_t(begin + span), scores,
                          static_cast<float *>(workspace.of(thread)));
        });
        if (!p.selecting)
            continue;

        selection.run(
            selection_memory, FLOAT32, rows,
            [&](int64_t row) { return ScoreRow{scores_of(row), indexer.visible(base + row)}; },
            [&](int64_t row, const float *, const int32_t *best) {
                int32_t *to =
                    static_cast<int32_t *>(result) + indexer.position(p.result, base + row);
                for (int rank = 0; rank < p.k; ++rank)
                    to[rank * p.result.stride[2]] = best[rank] < 0 ? -1 : best[rank] + p.offset;
            });
    }
    return MRT_OK;
}

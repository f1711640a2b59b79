// Exact top-k of many rows, on all threads, for every kernel that selects.
#pragma once

#include "shortlist.h"

// Selects from one row at a time. It deals the scores into buckets and keeps the best of each; the
// k-th best of those is a floor that at least k scores reach, and seldom many more.
class RowSelector {
  public:
    RowSelector(Arena &arena, int64_t longest, int k)
        : k(k), buckets(int(round_up(max(4 * k, 256), SEARCH_STEP))), list(arena, k),
          maxima(arena.take<float>(max<int64_t>(buckets, longest / BLOCK) + SEARCH_STEP)) {}

    // Writes the k best in order, or as many as there are, and returns how many.
    template <typename T>
    MRT_NOINLINE int select(const T *row, int32_t length, float *values, int32_t *indices) {
        int32_t done = 0;
        if (length / BLOCK >= 8 * k)
            done = offer_best_blocks(row, length / BLOCK);
        else
            list.start(length >= 6 * k + 2 * SEARCH_STEP ? floor_of_combs(row, length) : -INF);
        for (; done < length; done += Shortlist::MOST_OFFERED)
            list.offer(row, done, min(length, done + Shortlist::MOST_OFFERED));
        return list.finish(values, indices);
    }

  private:
    static constexpr int BLOCK = 256;

    // In a long row a bucket is a block, and only the few that reach the floor are read again.
    template <typename T>
    int32_t offer_best_blocks(const T *row, int blocks) {
        for (int block = 0; block < blocks; ++block) {
            const T *scores = row + int64_t(block) * BLOCK;
            F32 best[4] = {splat(-INF), splat(-INF), splat(-INF), splat(-INF)};
            MRT_UNROLL
            for (int v = 0; v < BLOCK / LANES; ++v)
                best[v % 4] = max(load(scores + v * LANES), best[v % 4]);
            maxima[block] = reduce_max(max(max(best[0], best[1]), max(best[2], best[3])));
        }
        list.start(find_floor(maxima, blocks, k, k / 8));
        for (int first = 0; first < blocks; first += LANES) {
            uint32_t bits = mask_bits(load(maxima + first) >= list.bar());
            for (; bits; bits &= bits - 1) {
                const int32_t begin = (first + __builtin_ctz(bits)) * BLOCK;
                list.offer(row, begin, begin + BLOCK);
            }
        }
        return blocks * BLOCK;
    }

    // Otherwise a bucket takes scores at a fixed step, which spreads even a sorted row's best.
    template <typename T>
    float floor_of_combs(const T *row, int32_t length) {
        float *const best = maxima;
        const int step = int(round_up(clamp(length / 8, 4 * k, buckets), SEARCH_STEP));
        for (int i = 0; i < step; i += LANES)
            store(best + i, splat(-INF));
        const int64_t end = length / SEARCH_STEP * SEARCH_STEP;
        for (int64_t begin = 0; begin < end; begin += step) {
            const int64_t count = min<int64_t>(step, end - begin);
            for (int64_t i = 0; i < count; i += SEARCH_STEP) {
                MRT_UNROLL
                for (int v = 0; v < SEARCH_STEP; v += LANES)
                    store(best + i + v, max(load(row + begin + i + v), load(best + i + v)));
            }
        }
        return find_floor(best, step, k, k / 32);
    }

    const int k, buckets;
    Shortlist list;
    float *const maxima;
};

struct ScoreRow {
    const void *scores;
    int32_t length;
};

// Selects from up to `rows` rows of up to `length` scores. Rows too few to share evenly among the
// threads are cut into parts, whose lists are then selected from in turn.
class Selection {
  public:
    Selection(Cpu cpu, int64_t rows, int32_t length, int k)
        : cpu(cpu), longest(length), k(k), threads(threads_for(rows, length)),
          lists(min<int64_t>(rows, FEW * threads) * threads) {}

    // The memory that `run` needs, aligned to a cache line.
    size_t bytes() const {
        Arena arena;
        Lists{arena, lists * k};
        return arena.size() + threads * bytes_per_thread();
    }

    // row_at(row) gives a ScoreRow. sink(row, values, indices) gets each row's k best, sorted and
    // padded with (-inf, -1), once and on any thread.
    template <typename RowAt, typename Sink>
    void run(void *memory, int dtype, int64_t rows, const RowAt &row_at, const Sink &sink) const {
        Arena arena(memory);
        const Lists partial(arena, lists * k);
        char *const own = static_cast<char *>(memory) + arena.size();
        const size_t each = bytes_per_thread();
        const auto worker_of = [&](int thread) {
            Arena mine(own + thread * each);
            return Worker(mine, *this);
        };

        int32_t length = rows < FEW * threads ? 0 : longest;
        for (int64_t row = 0; rows < FEW * threads && row < rows; ++row)
            length = max(length, row_at(row).length);
        const int used = min(threads, threads_for(rows, length));
        const int parts = parts_for(rows, length, used);

        if (parts == 1) {
            const int64_t batch = ceil_div(16384, length + 16 * k + 256);
            parallel(used, ceil_div(rows, batch), [&](int64_t task, int thread) {
                Worker worker = worker_of(thread);
                for (int64_t row = task * batch; row < min(rows, (task + 1) * batch); ++row) {
                    const ScoreRow whole = row_at(row);
                    worker.select(whole.scores, dtype, 0, whole.length, worker.best, -INF);
                    sink(row, worker.best.values, worker.best.indices);
                }
            });
            return;
        }
        parallel(used, rows * parts, [&](int64_t task, int thread) {
            const ScoreRow whole = row_at(task / parts);
            const int64_t step = round_up(ceil_div(whole.length, parts), 64);
            const int64_t begin = min<int64_t>(task % parts * step, whole.length);
            const int64_t end = min<int64_t>(begin + step, whole.length);
            worker_of(thread).select(whole.scores, dtype, int32_t(begin), int32_t(end),
                                     partial.from(task * k), NOT_A_NUMBER);
        });
        parallel(min(used, threads_for(rows, parts * k)), rows, [&](int64_t row, int thread) {
            Worker worker = worker_of(thread);
            const Lists mine = partial.from(row * parts * k), best = worker.best;
            worker.select(mine.values, FLOAT32, 0, parts * k, best, -INF);
            for (int rank = 0; rank < k && best.indices[rank] >= 0; ++rank)
                best.indices[rank] = mine.indices[best.indices[rank]];
            sink(row, best.values, best.indices);
        });
    }

  private:
    static constexpr int FEW = 8; // rows per thread

    struct Lists {
        float *values;
        int32_t *indices;

        Lists(Arena &arena, int64_t count)
            : values(arena.take<float>(count)), indices(arena.take<int32_t>(count)) {}
        Lists from(int64_t start) const {
            Lists rest = *this;
            rest.values += start, rest.indices += start;
            return rest;
        }
    };

    struct Worker {
        int k;
        RowSelector selector;
        Lists best;

        Worker(Arena &arena, const Selection &of)
            : k(of.k), selector(arena, of.longest, k), best(arena, k) {}

        void select(const void *row, int dtype, int32_t begin, int32_t end, Lists to,
                    float padding) {
            const int found = with_dtype(dtype, [&](auto type) {
                const auto *scores = static_cast<const decltype(type) *>(row) + begin;
                return selector.select(scores, end - begin, to.values, to.indices);
            });
            for (int rank = 0; rank < found; ++rank)
                to.indices[rank] += begin;
            for (int rank = found; rank < k; ++rank)
                to.values[rank] = padding, to.indices[rank] = -1;
        }
    };

    size_t bytes_per_thread() const {
        Arena arena;
        Worker{arena, *this};
        return arena.size();
    }

    int threads_for(int64_t rows, int64_t length) const {
        return cpu.threads_for(double(rows) * (0.1 * length + 10.0 * k));
    }

    // The fewest parts that share out evenly, if each is long enough to repay its own list.
    int parts_for(int64_t rows, int32_t length, int used) const {
        int parts = 1;
        while (rows < FEW * used && rows * parts % used && length / (parts + 1) >= 32768 + 64 * k)
            ++parts;
        return parts;
    }

    const Cpu cpu;
    const int32_t longest;
    const int k, threads;
    const int64_t lists;
};

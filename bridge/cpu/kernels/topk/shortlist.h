// The exact top-k of one row, on one thread. Kernels run in IEEE mode, where float comparisons
// already skip NaN, take -0 as +0 and keep subnormals apart.
#pragma once

constexpr float NOT_A_NUMBER = __builtin_nanf("");

// Integers in the order of the floats, with no gaps.
MRT_INLINE int32_t order_key(float x) {
    const int32_t bits = bit_cast<int32_t>(x);
    return bits < 0 ? -(bits & 0x7fffffff) : bits;
}
MRT_INLINE float key_score(int64_t key) {
    return bit_cast<float>(key < 0 ? uint32_t(-key) | 0x80000000u : uint32_t(key));
}
// The least float above x. Nothing reaches that of +inf, which is a NaN.
MRT_INLINE float just_above(float x) {
    return key_score(order_key(x) + 1);
}

// The searches below read whole steps, and need room to pad an array to one.
constexpr int SEARCH_STEP = min(4 * LANES, 32);

inline int count_reaching(const float *values, int count, float bar) {
    I32 found[2] = {};
    for (int i = 0; i < count; i += SEARCH_STEP) {
        MRT_UNROLL
        for (int v = 0; v < SEARCH_STEP / LANES; ++v)
            found[v % 2] -= load(values + i + v * LANES) >= bar;
    }
    return reduce_sum(found[0] + found[1]);
}

// A floor that at least k of `count` >= k values reach and at most k + slack exceed, by bisection.
inline float find_floor(float *values, int count, int k, int slack) {
    for (int i = 0; i < SEARCH_STEP; i += LANES)
        store(values + count + i, splat(NOT_A_NUMBER));
    F32 least = splat(INF), most = splat(-INF);
    for (int i = 0; i < count; i += 2 * LANES) {
        const F32 a = load(values + i), b = load(values + i + LANES);
        least = min(min(b, a), least);
        most = max(max(b, a), most);
    }
    int64_t low = order_key(reduce_min(least)), high = order_key(reduce_max(most));
    while (low < high) {
        const int64_t middle = high - (high - low) / 2;
        const int reached = count_reaching(values, count, key_score(middle));
        if (reached < k)
            high = middle - 1;
        else if (reached > k + slack)
            low = middle;
        else
            return key_score(middle);
    }
    return key_score(low);
}

#ifndef MRT_ISA_AVX512
// For each mask of lanes, the numbers of those that are set, first.
struct SetLanes {
    alignas(I32) int32_t numbers[1 << LANES][LANES] = {};
    uint8_t counts[1 << LANES] = {};

    constexpr SetLanes() {
        for (int mask = 0; mask < 1 << LANES; ++mask)
            for (int lane = 0; lane < LANES; ++lane)
                if (mask >> lane & 1)
                    numbers[mask][counts[mask]++] = lane;
    }
};
constexpr SetLanes SET_LANES;
#endif

// Stores `first` plus the number of each lane that is set in the mask, and returns their end. It
// writes a whole vector.
MRT_INLINE int32_t *append_lanes(int32_t *next, I32 first, I32 mask) {
    const uint32_t bits = mask_bits(mask);
#ifdef MRT_ISA_AVX512
    store(next, I32(_mm512_maskz_compress_epi32(__mmask16(bits), __m512i(first + lane_index()))));
    return next + __builtin_popcount(bits);
#else
    store(next, first + load(SET_LANES.numbers[bits]));
    return next + SET_LANES.counts[bits];
#endif
}

// Does second(word, first(word)) for each word, each step for several words at a time, so that the
// loads for one word need not wait to learn where the word before it is stored.
template <typename First, typename Second>
MRT_INLINE void in_batches(const uint64_t *words, int count, First first, Second second) {
    constexpr int BATCH = 4;
    int done = 0;
    for (; done + BATCH <= count; done += BATCH) {
        uint64_t batch[BATCH];
        int32_t results[BATCH];
        MRT_UNROLL
        for (int i = 0; i < BATCH; ++i)
            batch[i] = words[done + i];
        __asm__("" ::: "memory"); // or the compiler sinks each load to its use
        MRT_UNROLL
        for (int i = 0; i < BATCH; ++i)
            results[i] = first(batch[i]);
        MRT_UNROLL
        for (int i = 0; i < BATCH; ++i)
            second(batch[i], results[i]);
    }
    for (; done < count; ++done)
        second(words[done], first(words[done]));
}

// The scores that may still be among the k best, in the order in which they came.
class Shortlist {
  public:
    static constexpr int MOST_OFFERED = 1024;

    Shortlist(Arena &arena, int k)
        : k(k), slack(k / 16 + 4), crowded(2 * k + 256), values(arena.take<float>(room())),
          indices(arena.take<int32_t>(room())), order(arena.take<uint64_t>(crowded)),
          spare(arena.take<uint64_t>(crowded)) {}

    // Starts a row in which at least k scores reach `floor`, unless that is -inf.
    void start(float floor) {
        count = 0;
        least = floor;
    }

    // What a score must reach from here on.
    float bar() const { return least; }

    // Offers row[begin..end), at most MOST_OFFERED scores, which follow all the earlier ones.
    template <typename T>
    void offer(const T *row, int32_t begin, int32_t end) {
        const F32 bars = splat(least);
        int32_t *next = indices + count;
        I32 first = splat(begin);
        const auto keep = [&](I32 mask) {
            next = append_lanes(next, first, mask);
            first += LANES;
        };
        int64_t i = begin;
        for (; i + 4 * LANES <= end; i += 4 * LANES) {
            MRT_UNROLL
            for (int v = 0; v < 4; ++v)
                keep(load(row + i + v * LANES) >= bars);
        }
        for (; i < end; i += LANES)
            keep((load(row + i, end - i) >= bars) & first_lanes(end - i));

        const int before = count;
        count = int(next - indices);
        for (int j = before; j < count; ++j)
            values[j] = to_float(row[indices[j]]);
        if (count >= crowded)
            trim();
        else if (before < k && count >= k)
            least = just_above(least); // later ties would lose to these
    }

    // Writes the k best in order, or all if there are fewer, and returns how many.
    int finish(float *best_values, int32_t *best_indices) {
        if (count > k + k / 2 + 16)
            trim();
        const uint64_t *sorted = sort();
        const int found = min(count, k);
        for (int rank = 0; rank < found; ++rank) {
            best_values[rank] = values[uint32_t(sorted[rank])];
            best_indices[rank] = indices[uint32_t(sorted[rank])];
        }
        return found;
    }

  private:
    int room() const { return crowded + MOST_OFFERED + SEARCH_STEP; }

    // Cuts the list to between k and k + slack, and raises the bar.
    MRT_NOINLINE void trim() {
        const float floor = find_floor(values, count, k, slack);
        least = just_above(floor);
        int ties = k - count_reaching(values, count, least), kept = 0;
        for (int i = 0; i < count; i += LANES) {
            const F32 some = load(values + i);
            uint32_t bits = mask_bits(some > floor);
            for (uint32_t tied = mask_bits(some == floor); tied && ties > 0; --ties) {
                bits |= tied & -tied;
                tied &= tied - 1;
            }
            for (; bits; bits &= bits - 1, ++kept) {
                values[kept] = values[i + __builtin_ctz(bits)];
                indices[kept] = indices[i + __builtin_ctz(bits)];
            }
        }
        count = kept;
    }

    // Positions in the list, best first, each in the low half of a word. The high half is the
    // distance below the best key, so a stable radix sort needs only the digits that differ.
    const uint64_t *sort() {
        int32_t high = INT32_MIN, low = INT32_MAX;
        for (int i = 0; i < count; ++i) {
            high = max(high, order_key(values[i]));
            low = min(low, order_key(values[i]));
        }
        for (int i = 0; i < count; ++i)
            order[i] = uint64_t(uint32_t(high) - uint32_t(order_key(values[i]))) << 32 | i;
        if (count <= 40) {
            for (int i = 0; i < count; ++i) {
                int rank = 0;
                for (int other = 0; other < count; ++other)
                    rank += order[other] < order[i];
                spare[rank] = order[i];
            }
            return spare;
        }
        uint64_t *from = order, *to = spare;
        const uint64_t range = uint64_t(int64_t(high) - low);
        for (int shift = 0; range >> shift; shift += 8) {
            if (sort_by_byte(from, to, 32 + shift)) {
                uint64_t *const swapped = from;
                from = to, to = swapped;
            }
        }
        return from;
    }

    // False, with nothing moved, if the byte is the same in all, as with 16-bit scores.
    bool sort_by_byte(const uint64_t *from, uint64_t *to, int shift) const {
        const int total = count;
        int32_t starts[256] = {};
        in_batches(
            from, total, [&](uint64_t word) { return ++starts[uint8_t(word >> shift)]; },
            [](uint64_t, int32_t) {});
        if (starts[uint8_t(from[0] >> shift)] == total)
            return false;
        for (int32_t byte = 0, sum = 0; byte < 256; ++byte) {
            const int32_t here = starts[byte];
            starts[byte] = sum;
            sum += here;
        }
        in_batches(
            from, total, [&](uint64_t word) { return starts[uint8_t(word >> shift)]++; },
            [&](uint64_t word, int32_t place) { to[place] = word; });
        return true;
    }

    const int k, slack, crowded;
    float *const values;
    int32_t *const indices;
    uint64_t *const order, *const spare;
    int count = 0;
    float least = -INF;
};

// verify_rows, in one threadgroup: rank every draft by its chance of being reached and accepted,
// choose how many to take, and count them by lane.
#include "common/common.h"
#include "params.h"

// Draft n = lane * drafts + position stays with thread n % THREADS, in its slot n / THREADS.
enum VerifyRowsSizes { THREADS = 512, SIMDS = THREADS / 32 };

struct VerifyRowsShared {
    float survival[MAX_DRAFTS]; // -1 for a draft past its lane's maximum
    float sums[SIMDS];
    float worths[SIMDS];
    int counts[SIMDS];
};

inline int most_rows(constant VerifyRowsParams &p, const device int *maximum, int lane) {
    const int given = p.maximum.present ? maximum[lane * p.maximum.stride[0]] : int(MAX_DRAFTS);
    return clamp(given, 1, p.drafts + 1);
}

inline float acceptance(float confidence, float slope, float intercept) {
    const float sure = confidence > 0.0f ? confidence : 0.0f;
    // Clamped apart, since float32 holds 1 - 1e-6 to only two digits of its distance from 1.
    const float odds = clamp(1.0f - sure, 1e-6f, 0.999999f) / clamp(sure, 1e-6f, 0.999999f);
    return fmax(1.0f / (1.0f + exp(slope * log(odds) - intercept)), 0.0f);
}

// A merge sort, whose first runs are the lanes, since a lane's survivals already descend. A draft
// moves by the count of those in the neighbouring run that precede it; ties go to the lower lane.
template <int Slots>
inline void sort_drafts(constant VerifyRowsParams &p, const thread int *lanes,
                        const thread float *survivals, thread int *ranks,
                        threadgroup VerifyRowsShared &shared, Place at) {
    const int count = p.lanes * p.drafts;
    for (int level = 0; (1 << level) < p.lanes; ++level) {
        const int run = p.drafts << level;
        int found[Slots];
        UNROLL for (int slot = 0; slot < Slots; ++slot) found[slot] = 0;
        for (int step = 1 << (31 - int(clz(uint(run)))); step > 0; step /= 2) {
            UNROLL for (int slot = 0; slot < Slots; ++slot) {
                const int side = lanes[slot] >> level, next = found[slot] + step;
                const int where = (side ^ 1) * run + next - 1;
                const float other = shared.survival[min(where, count - 1)];
                const bool precedes = side % 2 ? other >= survivals[slot] : other > survivals[slot];
                found[slot] = next <= run && where < count && precedes ? next : found[slot];
            }
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        UNROLL for (int slot = 0; slot < Slots; ++slot) {
            ranks[slot] += found[slot] - (lanes[slot] >> level) % 2 * run;
            if (slot * THREADS + int(at.index) < count)
                shared.survival[ranks[slot]] = survivals[slot];
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
}

// How many of the sorted drafts to take. Each thread judges a run of Slots of them, given the cost
// before each and after the last.
template <int Slots>
inline int drafts_to_take(constant VerifyRowsParams &p, const thread uint *costs,
                          threadgroup VerifyRowsShared &shared, Place at) {
    const int count = p.lanes * p.drafts, begin = int(at.index) * Slots;
    float offers[Slots], own = 0.0f;
    UNROLL for (int slot = 0; slot < Slots; ++slot) {
        offers[slot] = begin + slot < count ? shared.survival[begin + slot] : -1.0f;
        own += max(offers[slot], 0.0f);
    }
    float gain = simd_prefix_exclusive_sum(own);
    if (at.lane == 31)
        shared.sums[at.simd] = gain + own;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    gain += float(p.lanes) + simd_sum(at.lane < at.simd ? shared.sums[at.lane] : 0.0f);

    // Without lookahead all worths stay equal, and the least count wins: the first to stop.
    float price = from_bits(costs[0], p.cost.dtype);
    float best = p.lookahead && at.index == 0 ? fmax(gain / price, 0.0f) : 0.0f;
    int taken = p.lookahead ? 0 : count;
    UNROLL for (int slot = 0; slot < Slots; ++slot) {
        const float next = from_bits(costs[slot + 1], p.cost.dtype);
        const bool offered = offers[slot] >= 0.0f;
        // This form of worth(n + 1) > worth(n) does not lose a small survival in the sum.
        const bool raises = offered && offers[slot] * price > gain * (next - price);
        gain += offers[slot];
        price = next;
        if (!p.lookahead && !raises) {
            taken = min(taken, begin + slot);
        } else if (p.lookahead && offered && gain / price > best) {
            best = gain / price;
            taken = begin + slot + 1;
        }
    }

    const float simd_best = simd_max(best);
    taken = simd_min(best == simd_best ? taken : count);
    if (at.lane == 0) {
        shared.worths[at.simd] = simd_best;
        shared.counts[at.simd] = taken;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const uint part = at.lane % uint(SIMDS);
    const float greatest = simd_max(shared.worths[part]);
    return simd_min(shared.worths[part] == greatest ? shared.counts[part] : count);
}

// Needs THREADS threads, and Slots * THREADS >= lanes * drafts.
template <int Slots>
KERNEL void verify_rows(constant VerifyRowsParams &p, const device uchar *confidence,
                        const device uchar *cost, const device uchar *intercept,
                        const device int *maximum, device int *rows,
                        threadgroup VerifyRowsShared &shared, Place at) {
    const int count = p.lanes * p.drafts, index = int(at.index);
    if (p.every_row || count == 0) {
        for (int lane = index; lane < p.lanes; lane += THREADS)
            rows[lane * p.rows.stride[0]] = most_rows(p, maximum, lane);
        return;
    }

    uint costs[Slots + 1], confidences[Slots], intercepts[Slots];
    int lanes[Slots], ranks[Slots];
    UNROLL for (int slot = 0; slot <= Slots; ++slot) {
        const int n = index * Slots + slot;
        costs[slot] = load_bits(cost, p.cost.dtype, (p.lanes + n) * p.cost.stride[0], n <= count);
    }
    UNROLL for (int slot = 0; slot < Slots; ++slot) {
        ranks[slot] = min(slot * THREADS + index, count - 1);
        lanes[slot] = ranks[slot] / p.drafts;
        const int position = ranks[slot] - lanes[slot] * p.drafts;
        confidences[slot] = load_bits(
            confidence, p.confidence.dtype,
            lanes[slot] * p.confidence.stride[0] + position * p.confidence.stride[1], true);
        intercepts[slot] = load_bits(intercept, p.intercept.dtype, position * p.intercept.stride[0],
                                     p.intercept.present != 0);
    }
    UNROLL for (int slot = 0; slot < Slots; ++slot) {
        const int n = slot * THREADS + index;
        if (n < count) {
            const int most = most_rows(p, maximum, lanes[slot]);
            const float chance =
                acceptance(from_bits(confidences[slot], p.confidence.dtype), p.slope,
                           from_bits(intercepts[slot], p.intercept.dtype));
            shared.survival[n] = n - lanes[slot] * p.drafts + 1 < most ? chance : -1.0f;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int lane = index; lane < p.lanes; lane += THREADS) {
        float survival = 1.0f;
        for (int n = lane * p.drafts; n < (lane + 1) * p.drafts; ++n) {
            const float chance = shared.survival[n];
            survival = chance < 0.0f ? -1.0f : survival * chance;
            shared.survival[n] = survival;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float survivals[Slots];
    UNROLL for (int slot = 0; slot < Slots; ++slot) survivals[slot] = shared.survival[ranks[slot]];
    sort_drafts<Slots>(p, lanes, survivals, ranks, shared, at);
    const int taken = drafts_to_take<Slots>(p, costs, shared, at);

    // The survivals are spent: their array now marks, in the first order, what was taken. A lane's
    // rows are written by its first draft that was not, or else by its last.
    UNROLL for (int slot = 0; slot < Slots; ++slot) shared.survival[slot * THREADS + index] =
        ranks[slot] < taken ? 1.0f : 0.0f;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    UNROLL for (int slot = 0; slot < Slots; ++slot) {
        const int n = slot * THREADS + index, position = n - lanes[slot] * p.drafts;
        const bool kept = ranks[slot] < taken;
        if (n < count &&
            (kept ? position + 1 == p.drafts : position == 0 || shared.survival[n - 1] > 0.0f))
            rows[lanes[slot] * p.rows.stride[0]] = position + (kept ? 2 : 1);
    }
}

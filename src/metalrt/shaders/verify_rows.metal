// verify_rows, in one threadgroup: sort every draft by its chance of being accepted, choose how
// many to take, and count them by lane.
#include "common.h"
#include "params/verify_rows.h"

struct VerifyRowsShared {
    float survival[MAX_DRAFTS]; // -1 for padding, and for a draft past its lane's maximum
    ushort origin[MAX_DRAFTS];  // lane * drafts + position
    float sums[16];
    float worths[16];
    int counts[16];
    int offered[16];
};

inline int most_rows(constant VerifyRowsParams &p, const device int *maximum, int lane) {
    const int all = p.drafts + 1;
    return p.maximum.present ? clamp(maximum[lane * p.maximum.stride[0]], 1, all) : all;
}

inline float acceptance(float confidence, float slope, float intercept) {
    const float sure = confidence > 0.0f ? confidence : 0.0f;
    // Clamped apart, since float32 holds 1 - 1e-6 to only two digits of its distance from 1.
    const float odds = clamp(1.0f - sure, 1e-6f, 0.999999f) / clamp(sure, 1e-6f, 0.999999f);
    return fmax(1.0f / (1.0f + exp(slope * log(odds) - intercept)), 0.0f);
}

// A bitonic sort of `size` entries, a power of two: descending, with ties to the lower origin.
inline void sort_drafts(threadgroup VerifyRowsShared &shared, uint size, Place at) {
    for (uint run = 2; run <= size; run *= 2) {
        for (uint gap = run / 2; gap > 0; gap /= 2) {
            for (uint pair = at.index; pair < size / 2; pair += at.threads) {
                const uint low = 2 * pair - (pair & (gap - 1));
                const uint high = low + gap;
                const float first = shared.survival[low], second = shared.survival[high];
                const ushort from = shared.origin[low], to = shared.origin[high];
                const bool ordered = first > second || (first == second && from < to);
                if (ordered != ((low & run) == 0)) {
                    shared.survival[low] = second;
                    shared.survival[high] = first;
                    shared.origin[low] = to;
                    shared.origin[high] = from;
                }
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
        }
    }
}

// How many of the sorted drafts to take. Each thread judges a run of them.
inline int drafts_to_take(constant VerifyRowsParams &p, const device uchar *cost,
                          threadgroup VerifyRowsShared &shared, Place at) {
    const int count = p.lanes * p.drafts;
    const int share = (count + int(at.threads) - 1) / int(at.threads);
    const int begin = min(int(at.index) * share, count), end = min(begin + share, count);
    const bool leads = at.lane < at.threads / 32;

    float own = 0.0f;
    int offered = 0;
    for (int n = begin; n < end; ++n) {
        own += max(shared.survival[n], 0.0f);
        offered += shared.survival[n] >= 0.0f ? 1 : 0;
    }
    const float before = simd_prefix_exclusive_sum(own);
    offered = simd_sum(offered);
    if (at.lane == 31) {
        shared.sums[at.simd] = before + own;
        shared.offered[at.simd] = offered;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    offered = simd_sum(leads ? shared.offered[at.lane] : 0);
    float gain =
        float(p.lanes) + simd_sum(at.lane < at.simd ? shared.sums[at.lane] : 0.0f) + before;

    // Without lookahead all worths stay equal, and the least count wins: the first to stop.
    float price = load_any(cost, p.cost.dtype, (p.lanes + begin) * p.cost.stride[0]);
    float best = p.lookahead && at.index == 0 ? fmax(gain / price, 0.0f) : 0.0f;
    int taken = p.lookahead ? 0 : offered;
    for (int n = begin; n < min(end, offered); ++n) {
        const float survival = shared.survival[n];
        const float next = load_any(cost, p.cost.dtype, (p.lanes + n + 1) * p.cost.stride[0]);
        // This form of worth(n + 1) > worth(n) does not lose a small survival in the sum.
        const bool raises = survival * price > gain * (next - price);
        gain += survival;
        price = next;
        if (!p.lookahead && !raises) {
            taken = min(taken, n);
        } else if (p.lookahead && gain / price > best) {
            best = gain / price;
            taken = n + 1;
        }
    }

    const float simd_best = simd_max(best);
    taken = simd_min(best == simd_best ? taken : int(MAX_DRAFTS));
    if (at.lane == 0) {
        shared.worths[at.simd] = simd_best;
        shared.counts[at.simd] = taken;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    best = leads ? shared.worths[at.lane] : -1.0f;
    return simd_min(best == simd_max(best) ? shared.counts[at.lane] : int(MAX_DRAFTS));
}

KERNEL void verify_rows(constant VerifyRowsParams &p, const device uchar *confidence,
                        const device uchar *cost, const device uchar *intercept,
                        const device int *maximum, device int *rows,
                        threadgroup VerifyRowsShared &shared, Place at) {
    const int thread_count = int(at.threads), count = p.lanes * p.drafts;
    if (p.every_row || count == 0) {
        for (int lane = int(at.index); lane < p.lanes; lane += thread_count)
            rows[lane * p.rows.stride[0]] = most_rows(p, maximum, lane);
        return;
    }

    int size = 1;
    while (size < count)
        size *= 2;
    for (int n = int(at.index); n < size; n += thread_count) {
        const int lane = n / p.drafts, position = n - lane * p.drafts;
        float chance = -1.0f;
        if (n < count) {
            const long where = lane * p.confidence.stride[0] + position * p.confidence.stride[1];
            const float shift = p.intercept.present ? load_any(intercept, p.intercept.dtype,
                                                               position * p.intercept.stride[0])
                                                    : 0.0f;
            chance = acceptance(load_any(confidence, p.confidence.dtype, where), p.slope, shift);
            if (position + 1 >= most_rows(p, maximum, lane))
                chance = -1.0f;
        }
        shared.survival[n] = chance;
        shared.origin[n] = ushort(n);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int lane = int(at.index); lane < p.lanes; lane += thread_count) {
        float survival = 1.0f;
        for (int n = lane * p.drafts; n < (lane + 1) * p.drafts; ++n) {
            const float chance = shared.survival[n];
            survival = chance < 0.0f ? -1.0f : survival * chance;
            shared.survival[n] = survival;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    sort_drafts(shared, uint(size), at);
    const int taken = drafts_to_take(p, cost, shared, at);

    // The survivals are spent: their array now marks, in the original order, what was taken.
    for (int n = int(at.index); n < size; n += thread_count)
        shared.survival[shared.origin[n]] = n < taken ? 1.0f : 0.0f;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int lane = int(at.index); lane < p.lanes; lane += thread_count) {
        float total = 1.0f;
        for (int n = lane * p.drafts; n < (lane + 1) * p.drafts; ++n)
            total += shared.survival[n];
        rows[lane * p.rows.stride[0]] = int(total);
    }
}

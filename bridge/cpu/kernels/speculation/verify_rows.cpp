// verify_rows. A lane's survivals already descend, so a heap of the lanes yields them all in order.
#include "speculation/params.h"

// A lane's next draft. A larger offer comes sooner: it holds the survival's bits, then ~lane.
typedef uint64_t Offer;

Offer make_offer(float survival, int32_t lane) {
    return uint64_t(bit_cast<uint32_t>(survival)) << 32 | uint32_t(~lane);
}

void sift_down(Offer *heap, int size, int at) {
    const Offer moving = heap[at];
    for (int child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] > heap[child];
        if (heap[child] < moving)
            break;
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

void find_survivals(const VerifyRowsParams &p, const void *confidence, const void *intercept,
                    int64_t lane, int count, float *survivals) {
    const Operand &c = p.confidence, &i = p.intercept;
    for (int at = 0; at < count; at += LANES) {
        const int64_t where = lane * c.stride[0] + at * c.stride[1];
        const F32 sure = max(load_any(confidence, c.dtype, where, count - at, c.stride[1]), F32{});
        const F32 shift =
            i.present ? load_any(intercept, i.dtype, at * i.stride[0], count - at, i.stride[0])
                      : F32{};
        // Clamped apart, since float32 holds 1 - 1e-6 to only two digits of its distance from 1.
        const auto clamped = [](F32 x) { return min(max(x, splat(1e-6f)), splat(0.999999f)); };
        const F32 logit = log(clamped(sure) / clamped(1.f - sure));
        store(survivals + at, max(sigmoid(p.slope * logit + shift), F32{}), count - at);
    }
    for (int at = 1; at < count; ++at)
        survivals[at] *= survivals[at - 1];
}

mrt_status run(Cpu, const VerifyRowsParams &p, const void *confidence, const void *cost,
               const void *intercept, const int32_t *maximum, int32_t *rows) {
    Offer *heap;
    float *survivals;
    int32_t *order, *most, *offered;
    const auto carve = [&](Arena arena) {
        heap = arena.take<Offer>(p.lanes);
        survivals = arena.take<float>(p.lanes * p.drafts);
        order = arena.take<int32_t>(p.lanes * p.drafts);
        most = arena.take<int32_t>(p.lanes);
        offered = arena.take<int32_t>(p.lanes);
        return arena.size();
    };
    const Workspace workspace(carve(Arena()));
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    carve(Arena(workspace.shared()));
    const FlushSubnormals flush;

    int size = 0;
    for (int32_t lane = 0; lane < p.lanes; ++lane) {
        const int32_t given = p.maximum.present ? maximum[lane * p.maximum.stride[0]] : MAX_ROWS;
        most[lane] = int32_t(clamp(given, 1, p.drafts + 1)) - 1;
        rows[lane * p.rows.stride[0]] = p.every_row ? most[lane] + 1 : 1;
        if (most[lane] && !p.every_row) {
            find_survivals(p, confidence, intercept, lane, most[lane], survivals + lane * p.drafts);
            heap[size++] = make_offer(survivals[lane * p.drafts], lane);
            offered[lane] = 1;
        }
    }
    for (int at = size / 2; at-- > 0;)
        sift_down(heap, size, at);

    const auto price_of = [&](int count) {
        return double(load_any(cost, p.cost.dtype, (p.lanes + count) * p.cost.stride[0]));
    };
    double gain = p.lanes, price = price_of(0), best = gain / price;
    int taken = 0;
    for (int count = 1; size > 0; ++count) {
        const int32_t lane = order[count - 1] = ~int32_t(heap[0]);
        const double survival = bit_cast<float>(uint32_t(heap[0] >> 32)), next = price_of(count);
        // This form of worth(n + 1) > worth(n) does not lose a small survival in the sum.
        if (!p.lookahead && !(survival * price > gain * (next - price)))
            break;
        gain += survival;
        price = next;
        if (!p.lookahead || gain / price > best) {
            best = gain / price;
            taken = count;
        }
        const bool more = offered[lane] < most[lane];
        heap[0] =
            more ? make_offer(survivals[lane * p.drafts + offered[lane]++], lane) : heap[--size];
        sift_down(heap, size, 0);
    }
    for (int n = 0; n < taken; ++n)
        ++rows[order[n] * p.rows.stride[0]];
    return MRT_OK;
}

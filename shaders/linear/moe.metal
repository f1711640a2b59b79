// What an expert layer needs besides products: choosing experts, grouping rows, and mixing results.
#include "common/order_key.h"
#include "dots.h"

#define MOE_SIMDS 9 // at most

struct RouteMemory {
    float2 sums[MOE_SIMDS];
};

// One SIMD group lists a row's best experts. Each round finds the best that comes after the last,
// so that they are distinct and in range whatever the logits hold. A lane keeps the keys of its
// first `Held` experts in registers, since the rounds would otherwise be one long chain of loads.
template <int Held>
inline void choose_experts(constant RouteParams &p, const device float *logits,
                           const device uchar *scales, device int *chosen, device float *shares,
                           Place at) {
    const int lane = int(at.lane);
    uint keys[Held]; // 0 once chosen, and beyond the last expert
    UNROLL for (int i = 0; i < Held; ++i) keys[i] =
        as_type<uint>(logits[min(32 * i + lane, p.experts - 1)]);
    UNROLL for (int i = 0; i < Held; ++i) {
        keys[i] = 32 * i + lane < p.experts ? max(key_of_bits(keys[i]), 1u) : 0u;
    }
    uint last_key = UINT_MAX;
    int last = -1;
    float best = 0.0f, held = 0.0f; // the logits of rank 0, and of rank `lane`
    ROLLED for (int rank = 0; rank < p.k; ++rank) {
        uint own_key = 0u;
        int own = INT_MAX;
        UNROLL for (int i = 0; i < Held; ++i) {
            keys[i] = 32 * i + lane == last ? 0u : keys[i];
            own = keys[i] > own_key ? 32 * i + lane : own;
            own_key = max(own_key, keys[i]);
        }
        ROLLED for (int e = 32 * Held + lane; e < p.experts; e += 32) {
            const uint key = max(order_key(logits[e]), 1u);
            const bool after = key < last_key || (key == last_key && e > last);
            own = after && key > own_key ? e : own;
            own_key = after ? max(own_key, key) : own_key;
        }
        last_key = simd_max(own_key);
        last = simd_min(own_key == last_key ? own : INT_MAX);
        best = rank == 0 ? key_score(last_key) : best;
        held = lane == rank ? key_score(last_key) : held;
        if (lane == rank % 32)
            chosen[rank] = last;
    }
    float total = 0.0f;
    for (int i = lane; i < (p.normalize ? p.k : p.experts); i += 32)
        total += exp((!p.normalize ? logits[i] : i < 32 ? held : logits[chosen[i]]) - best);
    total = simd_sum(total);
    for (int rank = lane; rank < p.k; rank += 32) {
        float share = fast::divide(exp((rank < 32 ? held : logits[chosen[rank]]) - best), total);
        if (p.scales.present)
            share *= load_any(scales, p.scales.dtype, chosen[rank] * p.scales.stride[0]);
        shares[rank] = share;
    }
}

// A threadgroup takes a row. While one SIMD group chooses, the others work out the weight of the
// shared expert, if there is one.
template <int Held>
KERNEL void moe_route(constant RouteParams &p, const device float *logits, const device uchar *x,
                      const device uchar *norm, const device uchar *vector,
                      const device uchar *scales, device int *chosen, device float *shares,
                      device float *shared_shares, threadgroup RouteMemory &memory, Place at) {
    const long row = at.group.x;
    float2 sums = float2(0.0f); // the product with `vector`, and the squares
    if (at.simd == 0u) {
        choose_experts<Held>(p, logits + row * p.experts, scales, chosen + row * p.k,
                             shares + row * p.k, at);
    } else if (p.vector.present) {
        const Row from = row_of(x, p.x, int(row));
        const Row weight = row_of(norm, p.norm, 0), gate = row_of(vector, p.vector, 0);
        for (int i = 8 * int(at.index - 32u); i < p.width; i += 8 * int(at.threads - 32u)) {
            Weighted input;
            Eight factors;
            input.fetch(from, weight, p.norm.present, i, p.width);
            factors.fetch(true, gate, i);
            float a[8], b[8], squares = 0.0f;
            input.widen(from, weight, p.norm.present, p.width - i, squares, a);
            factors.widen(gate.dtype, p.width - i, b);
            UNROLL for (int j = 0; j < 8; ++j) sums.x = fma(a[j], b[j], sums.x);
            sums.y += squares;
        }
    }
    if (!p.vector.present)
        return;
    sums = simd_sum(sums);
    if (at.lane == 0u)
        memory.sums[at.simd] = sums;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (at.index == 0u) {
        for (uint i = 1u; i < at.threads / 32u; ++i)
            sums += memory.sums[i];
        const float factor = p.norm.present ? norm_factor(sums.y, p.width, p.eps) : 1.0f;
        shared_shares[row] = 1.0f / (1.0f + exp(-sums.x * factor));
    }
}

struct SortMemory {
    atomic_int counts[MOST_SORTED_EXPERTS];
};

// One threadgroup gives each pair a slot, so that every `group_rows` slots have one expert. The
// order within an expert varies from run to run, but no result depends on it. A pair whose expert
// is out of range gets slot -1.
KERNEL void moe_sort(constant SortParams &p, const device int *chosen, device int *slots,
                     device int *sources, device int *experts, threadgroup SortMemory &memory,
                     Place at) {
    const int index = int(at.index), threads = int(at.threads);
    for (int e = index; e < p.experts; e += threads)
        atomic_store_explicit(&memory.counts[e], 0, memory_order_relaxed);
    for (int i = index; i < p.groups * p.group_rows; i += threads)
        sources[i] = -1;
    for (int i = index; i < p.groups; i += threads)
        experts[i] = -1;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int pair = index; pair < p.pairs; pair += threads) {
        if (uint(chosen[pair]) < uint(p.experts))
            atomic_fetch_add_explicit(&memory.counts[chosen[pair]], 1, memory_order_relaxed);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    // Each count becomes its expert's first slot.
    for (int first = 0, used = 0; first < p.experts && at.simd == 0u; first += 32) {
        const int e = first + int(at.lane);
        const int count =
            e < p.experts ? atomic_load_explicit(&memory.counts[e], memory_order_relaxed) : 0;
        const int padded = (count + p.group_rows - 1) / p.group_rows * p.group_rows;
        const int start = used + simd_prefix_exclusive_sum(padded);
        if (e < p.experts)
            atomic_store_explicit(&memory.counts[e], start, memory_order_relaxed);
        used += simd_sum(padded);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
    for (int pair = index; pair < p.pairs; pair += threads) {
        const int e = chosen[pair];
        const bool known = uint(e) < uint(p.experts);
        const int slot =
            known ? atomic_fetch_add_explicit(&memory.counts[e], 1, memory_order_relaxed) : -1;
        slots[pair] = slot;
        if (!known)
            continue;
        sources[slot] = pair / p.k;
        if (slot % p.group_rows == 0)
            experts[slot / p.group_rows] = e;
    }
}

inline uint fetch_residual(constant MixParams &p, const device uchar *residual, bool wanted,
                           int row, int column) {
    return load_bits(residual, p.residual.dtype,
                     along(p.residual, 0, row) + along(p.residual, 1, column),
                     wanted && p.residual.present);
}

// The weighted sum of products that are already made. The grid is [rows, columns].
KERNEL void moe_mix(constant MixParams &p, const device float *hidden,
                    const device float *shared_hidden, const device int *slots,
                    const device float *shares, const device float *shared_shares,
                    const device uchar *residual, device uchar *y, Place at) {
    const int row = int(at.group.x), column = int(at.group.y * at.threads + at.index);
    if (column >= p.part.rows)
        return;
    const uint addend = fetch_residual(p, residual, true, row, column);
    float sum = 0.0f;
    if (p.shared_hidden.present)
        sum = shared_shares[row] * shared_hidden[row * p.shared_hidden.stride[0] + column];
    for (int pair = row * p.k; pair < (row + 1) * p.k; ++pair) {
        const float term = hidden[max(slots[pair], 0) * p.hidden.stride[0] + column];
        sum = slots[pair] < 0 ? sum : fma(shares[pair], term, sum);
    }
    store_any(y, p.y.dtype, along(p.y, 0, row) + along(p.y, 1, column),
              sum + from_bits(addend, p.residual.dtype));
}

struct DownMemory {
    float4 sums[MOE_SIMDS * 4];
    CodeTable table;
};

// The last product and the weighted sum at once, for a few rows. The grid is [rows, tiles], and the
// SIMD groups take the row's experts in turn, the shared one last.
template <int Set, long Known, bool Ahead>
KERNEL void
moe_down(constant MixParams &p, const device uchar *hidden, const device uchar *shared_hidden,
         const device uchar *weight, const device uchar *shared_weight, const device uchar *bias,
         const device int *chosen, const device float *shares, const device float *shared_shares,
         const device uchar *residual, device uchar *y, threadgroup DownMemory &memory, Place at) {
    const int row = int(at.group.x), tile = int(at.group.y), simds = int(at.threads / 32u);
    const int column = tile * TILE_ROWS + int(at.index);
    const bool stores = at.index < uint(TILE_ROWS) && column < p.part.rows;
    const uint addend = fetch_residual(p, residual, stores, row, column);
    fill_table<Set>(memory.table, at);

    float4 sums = float4(0.0f);
    for (int i = int(at.simd); i < p.k + p.shared_hidden.present; i += simds) {
        const bool routed = i < p.k;
        const float share = routed ? shares[row * p.k + i] : shared_shares[row];
        const int expert = routed ? chosen[row * p.k + i] : 0;
        if (uint(expert) >= uint(p.experts))
            continue;
        constant WeightPart &part = routed ? p.part : p.shared_part;
        const device uchar *from = tile_of(routed ? weight : shared_weight, part, expert, tile);
        Dots<Known, 1> dots;
        const device uchar *own = hidden + along(p.hidden, 1, i) * float_size(FLOAT32);
        dots.x[0] = dots.norm = routed ? row_of<Known>(own, p.hidden, row)
                                       : row_of<Known>(shared_hidden, p.shared_hidden, row);
        dots.normed = false;
        dots.width = routed ? p.width : p.shared_width;
        dots.clear();
        WITH_CODES(Set, part.layout.codes, add_dots,
                   (dots, from, part.layout, 0, 1, Ahead, memory.table, at));
        dots.reduce();
        if (p.bias.present && routed) {
            UNROLL for (int j = 0; j < 4; ++j) {
                const int own = min(tile * TILE_ROWS + 4 * int(at.lane % 4u) + j, p.part.rows - 1);
                dots.sums[0][j] +=
                    load_any(bias, p.bias.dtype, along(p.bias, 0, expert) + along(p.bias, 1, own));
            }
        }
        sums = fma(dots.sums[0], float4(share), sums);
    }
    if (at.lane < 4u)
        memory.sums[at.simd * 4u + at.lane] = sums;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (!stores)
        return;
    float sum = 0.0f;
    for (int i = 0; i < simds; ++i)
        sum += ((const threadgroup float *)memory.sums)[i * TILE_ROWS + int(at.index)];
    store_any(y, p.y.dtype, along(p.y, 0, row) + along(p.y, 1, column),
              sum + from_bits(addend, p.residual.dtype));
}

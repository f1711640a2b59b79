// What an expert layer needs besides products: choosing experts, grouping rows, and mixing results.
#include "common/order_key.h"
#include "dots.h"

#define MOE_SIMDS 9 // at most

struct RouteMemory {
    float2 sums[MOE_SIMDS];
};

// One SIMD group lists a row's best experts. Each round finds the best that comes after the last,
// so that they are distinct and in range whatever the logits hold.
inline void choose_experts(constant RouteParams &p, const device float *logits, device int *chosen,
                           device float *shares, Place at) {
    uint last_key = UINT_MAX;
    int last = -1;
    float best = 0.0f, total = 0.0f;
    for (int rank = 0; rank < p.k; ++rank) {
        uint own_key = 0u;
        int own = INT_MAX;
        for (int e = int(at.lane); e < p.experts; e += 32) {
            const uint key = order_key(logits[e]);
            const bool after = key < last_key || (key == last_key && e > last);
            if (after && (key > own_key || own == INT_MAX)) {
                own_key = key;
                own = e;
            }
        }
        last_key = simd_max(own_key);
        last = simd_min(own_key == last_key ? own : INT_MAX);
        best = rank == 0 ? key_score(last_key) : best;
        const float share = exp(key_score(last_key) - best);
        total += share;
        if (int(at.lane) == rank % 32) {
            chosen[rank] = last;
            shares[rank] = share;
        }
    }
    if (!p.normalize) {
        total = 0.0f;
        for (int e = int(at.lane); e < p.experts; e += 32)
            total += exp(logits[e] - best);
        total = simd_sum(total);
    }
    for (int rank = int(at.lane); rank < p.k; rank += 32)
        shares[rank] /= total;
}

// A threadgroup takes a row. `shares` is [M, k + 1], and its last column is the shared expert's,
// which the other SIMD groups work out meanwhile.
KERNEL void moe_route(constant RouteParams &p, const device float *logits, const device uchar *x,
                      const device uchar *norm, const device uchar *vector, device int *chosen,
                      device float *shares, threadgroup RouteMemory &memory, Place at) {
    const long row = at.group.x;
    float2 sums = float2(0.0f); // the product with `vector`, and the squares
    if (at.simd == 0u) {
        choose_experts(p, logits + row * p.experts, chosen + row * p.k, shares + row * (p.k + 1),
                       at);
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
        shares[row * (p.k + 1) + p.k] = 1.0f / (1.0f + exp(-sums.x * factor));
    }
}

struct SortMemory {
    atomic_int counts[MOST_SORTED_EXPERTS];
};

// One threadgroup gives each pair a slot, so that every `group_rows` slots have one expert. The
// order within an expert varies from run to run, but no result depends on it.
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
    for (int pair = index; pair < p.pairs; pair += threads)
        atomic_fetch_add_explicit(&memory.counts[chosen[pair]], 1, memory_order_relaxed);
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
        const int slot = atomic_fetch_add_explicit(&memory.counts[e], 1, memory_order_relaxed);
        slots[pair] = slot;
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
                    const device float *shares, const device uchar *residual, device uchar *y,
                    Place at) {
    const int row = int(at.group.x), column = int(at.group.y * at.threads + at.index);
    if (column >= p.part.rows)
        return;
    const uint addend = fetch_residual(p, residual, true, row, column);
    shares += row * (p.k + 1);
    float sum = 0.0f;
    if (p.shared_hidden.present)
        sum = shares[p.k] * shared_hidden[row * p.shared_hidden.stride[0] + column];
    for (int i = 0; i < p.k; ++i)
        sum = fma(shares[i], hidden[slots[row * p.k + i] * p.hidden.stride[0] + column], sum);
    store_any(y, p.y.dtype, along(p.y, 0, row) + along(p.y, 1, column),
              sum + from_bits(addend, p.residual.dtype));
}

struct DownMemory {
    float4 sums[MOE_SIMDS * 4];
    CodeTable table;
};

// The last product and the weighted sum at once, for a few rows. The grid is [rows, tiles], and the
// SIMD groups take the row's experts in turn, the shared one last.
template <int Set, long Known>
KERNEL void moe_down(constant MixParams &p, const device uchar *hidden,
                     const device uchar *shared_hidden, const device uchar *weight,
                     const device uchar *shared_weight, const device int *chosen,
                     const device float *shares, const device uchar *residual, device uchar *y,
                     threadgroup DownMemory &memory, Place at) {
    const int row = int(at.group.x), tile = int(at.group.y), simds = int(at.threads / 32u);
    const int column = tile * TILE_ROWS + int(at.index);
    const bool stores = at.index < uint(TILE_ROWS) && column < p.part.rows;
    const uint addend = fetch_residual(p, residual, stores, row, column);
    fill_table<Set>(memory.table, at);

    float4 sums = float4(0.0f);
    for (int i = int(at.simd); i < p.k + p.shared_hidden.present; i += simds) {
        const bool routed = i < p.k;
        const float share = shares[long(row) * (p.k + 1) + i];
        constant WeightPart &part = routed ? p.part : p.shared_part;
        const device uchar *from = routed ? tile_of(weight, part, chosen[row * p.k + i], tile)
                                          : tile_of(shared_weight, part, 0, tile);
        Dots<Known, 1> dots;
        dots.x[0] = dots.norm = routed ? row_of<Known>(hidden, p.hidden, row * p.k + i)
                                       : row_of<Known>(shared_hidden, p.shared_hidden, row);
        dots.normed = false;
        dots.width = routed ? p.width : p.shared_width;
        dots.clear();
        WITH_CODES(Set, part.layout.codes, add_dots,
                   (dots, from, part.layout, 0, 1, memory.table, at));
        dots.reduce();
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

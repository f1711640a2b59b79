// Merges the splits of each row, and applies the gate.
//
// When `stepping`, the splits have covered only earlier calls' keys. Each of this call's is then
// one more partial result, made here from k and v, while further threadgroups store them. So a step
// takes two dispatches, and no threadgroup reads what another writes.
#include "splits.h"

#define AHEAD 6 // the splits that a SIMD group loads at a time

template <int Simds>
struct FinishMemory {
    float4 sums[Simds][MAX_HEAD_DIM / 4];
    float2 stats[Simds];
};

struct Partial {
    Head sum;
    float top, total;
};

inline Partial no_keys() {
    const Partial none = {{float4(0.0f), float4(0.0f)}, NO_SCORE, 0.0f};
    return none;
}

template <int Count>
inline void merge(thread Partial &into, thread const Partial *others) {
    float top = into.top;
    UNROLL for (int n = 0; n < Count; ++n) top = max(top, others[n].top);
    const float kept = exp2(into.top - top);
    into.sum.low *= kept;
    into.sum.high *= kept;
    into.total *= kept;
    into.top = top;
    UNROLL for (int n = 0; n < Count; ++n) {
        const float weight = exp2(others[n].top - top);
        into.sum.low = fma(others[n].sum.low, float4(weight), into.sum.low);
        into.sum.high = fma(others[n].sum.high, float4(weight), into.sum.high);
        into.total = fma(others[n].total, weight, into.total);
    }
}

// This SIMD group's share of the `count` splits from `first` on.
template <int Simds>
inline void merge_splits(constant AttentionParams &p, const device float *sums,
                         const device float *stats, int first, int count, thread Partial &into,
                         Place at) {
    constexpr int ahead = Simds > 2 ? AHEAD : 1;
    ROLLED for (int next = int(at.simd) * ahead; next < count; next += Simds * ahead) {
        Partial loaded[ahead];
        UNROLL for (int n = 0; n < ahead; ++n) {
            // Past the end, the last split comes again with no weight, which saves a branch.
            const int index = first + min(next + n, count - 1);
            const float2 both = ((const device float2 *)stats)[index];
            const int2 quads = elements_of(4 * int(at.lane), 0);
            loaded[n].sum = load_quads(sums + index * p.pitch, quads, p.pitch);
            loaded[n].top = next + n < count ? both.x : -INFINITY;
            loaded[n].total = both.y;
        }
        merge<ahead>(into, loaded);
    }
}

// Thread t finishes elements t, t + threads and so on. `gates` holds their gates' bits.
template <int Simds>
inline void write_row(constant AttentionParams &p, Partial own, thread const uint *gates,
                      device uchar *y, long first, threadgroup FinishMemory<Simds> &memory,
                      Place at) {
    memory.sums[at.simd][at.lane] = own.sum.low;
    memory.sums[at.simd][at.lane + 32u] = own.sum.high;
    if (at.lane == 0u)
        memory.stats[at.simd] = float2(own.top, own.total);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    float top = NO_SCORE, total = 0.0f, weights[Simds];
    UNROLL for (int simd = 0; simd < Simds; ++simd) top = max(top, memory.stats[simd].x);
    UNROLL for (int simd = 0; simd < Simds; ++simd) {
        weights[simd] = exp2(memory.stats[simd].x - top);
        total = fma(weights[simd], memory.stats[simd].y, total);
    }
    UNROLL for (int n = 0; n * 32 * Simds < MAX_HEAD_DIM; ++n) {
        const int element = n * 32 * Simds + int(at.index);
        if (element >= p.dim)
            break;
        float sum = 0.0f;
        UNROLL for (int simd = 0; simd < Simds; ++simd) {
            sum = fma(weights[simd], ((const threadgroup float *)memory.sums[simd])[element], sum);
        }
        const float logit = from_bits(gates[n], p.gate.dtype);
        const float divisor = p.gate.present ? fma(total, exp2(-LOG2_E * logit), total) : total;
        store_any(y, p.y.dtype, first + element, total == 0.0f ? 0.0f : sum / divisor);
    }
}

// Zeroes one head of this threadgroup's share of the tokens around a chunk's own.
inline void zero_outside(constant AttentionParams &p, Sequence tokens, int head, device uchar *y,
                         Place at) {
    const int stride = clamp(p.batch.max_tokens, 1, p.span);
    const int end = min(tokens.end, p.first_token + p.span);
    ROLLED for (int t = max(tokens.begin, p.first_token) + int(at.group.y); t < end; t += stride) {
        const int count = t < tokens.start || t >= tokens.start + tokens.length ? p.dim : 0;
        ROLLED for (int element = int(at.index); element < count; element += int(at.threads)) {
            store_any(y, p.y.dtype, head_at(p.y, tokens.row, t, head) + element, 0.0f);
        }
    }
}

// The grid is [sequences, min(max_tokens, span), heads], with kv_heads more heads if `stepping`.
template <int Simds>
KERNEL void
attention_finish(constant AttentionParams &p, const device uchar *k, const device uchar *v,
                 const device uchar *gate, const device float *frequencies,
                 const device uchar *k_norm, const device int *start_pos,
                 const device int *page_table, const device int *offsets, const device int *lengths,
                 const device int *slots, const device float *queries, const device float *sums,
                 const device float *stats, device uchar *key_cache, device uchar *value_cache,
                 device uchar *y, threadgroup FinishMemory<Simds> &memory, Place at) {
    const float4 own_frequencies = load_frequencies(p, frequencies, at);
    const Chunk chunk =
        chunk_at(p, start_pos, offsets, lengths, slots, int(at.group.x), int(at.lane));
    const Splits splits = splits_of(p, chunk);
    const int head = int(at.group.z), i = splits.first + int(at.group.y);
    const int row = chunk.tokens.row, token = chunk.tokens.start + i;
    const bool storing = head >= p.heads;
    const int kv_head = storing ? head - p.heads : divided(head, p.group_inverse);

    if (i < splits.last) {
        uint gates[(MAX_HEAD_DIM + 32 * Simds - 1) / (32 * Simds)];
        UNROLL for (int n = 0; n * 32 * Simds < MAX_HEAD_DIM; ++n) {
            const int element = n * 32 * Simds + int(at.index);
            gates[n] = load_bits(gate, p.gate.dtype, head_at(p.gate, row, token, head) + element,
                                 p.gate.present && element < p.dim && !storing);
        }
        // The last SIMD groups take the new keys, since the first have the splits of a short cache.
        const Keys seen = visible_keys(p, chunk, i);
        const int end = storing ? i + 1 : p.stepping ? seen.end - chunk.start : 0;
        int j = (storing ? i : max(seen.begin - chunk.start, 0)) + Simds - 1 - int(at.simd);
        Partial own = no_keys();
        const int number = row_at(p, chunk, kv_head, i, storing ? 0 : head - kv_head * p.group);
        ROLLED for (; j < end; j += Simds) {
            const Head query = load_quads(queries + long(number) * MAX_HEAD_DIM,
                                          elements_of(4 * int(at.lane), 0), MAX_HEAD_DIM);
            const Entry entry =
                entry_at(p, k, v, k_norm, page_table, own_frequencies, chunk, j, kv_head, at);
            const Partial one = {entry.value, head_dot(query, entry.key), 1.0f};
            if (storing)
                store_entry(p, key_cache, value_cache, entry, kv_head, at);
            else if (entry.cell.page >= 0)
                merge<1>(own, &one);
        }
        if (!storing) {
            merge_splits<Simds>(p, sums, stats, number * p.splits, splits.count, own, at);
            write_row<Simds>(p, own, gates, y, head_at(p.y, row, token, head), memory, at);
        }
    }
    if (!storing && chunk.tokens.end - chunk.tokens.begin > chunk.tokens.length)
        zero_outside(p, chunk.tokens, head, y, at);
}

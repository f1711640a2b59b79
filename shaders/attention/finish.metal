// Merges the splits of each row, and applies the gate.
//
// When `stepping`, the splits have covered only earlier calls' keys. Each of this call's is then
// one more partial result, made here from k and v, while further threadgroups store them. So a step
// takes two dispatches, and no threadgroup reads what another writes.
#include "splits.h"

#define AHEAD 4 // the splits that a SIMD group loads at a time

template <int Simds>
struct FinishMemory {
    float2 sums[Simds][MAX_HEAD_DIM / 2];
    float2 stats[Simds];
};

struct Partial {
    Head sum;
    float top, total;
};

inline Partial no_keys() {
    Partial none;
    UNROLL for (int j = 0; j < PAIRS; ++j) none.sum.pair[j] = float2(0.0f);
    none.top = NO_SCORE;
    none.total = 0.0f;
    return none;
}

inline void merge(thread Partial &into, Partial other) {
    const float top = max(into.top, other.top);
    const float kept = exp2(into.top - top), added = exp2(other.top - top);
    UNROLL for (int j = 0; j < PAIRS; ++j) {
        into.sum.pair[j] = fma(other.sum.pair[j], float2(added), into.sum.pair[j] * kept);
    }
    into.top = top;
    into.total = fma(other.total, added, into.total * kept);
}

// This SIMD group's share of the `count` splits from `first` on.
template <int Simds>
inline void merge_splits(constant AttentionParams &p, const device float *sums,
                         const device float *stats, int first, int count, thread Partial &into,
                         Place at) {
    ROLLED for (int next = int(at.simd); next < count; next += AHEAD * Simds) {
        Partial loaded[AHEAD];
        UNROLL for (int n = 0; n < AHEAD; ++n) {
            loaded[n] = no_keys();
            const int index = first + next + n * Simds;
            if (next + n * Simds < count) {
                const device float2 *from = (const device float2 *)sums + index * (p.pitch / 2);
                const float2 pair = ((const device float2 *)stats)[index];
                loaded[n].top = pair.x;
                loaded[n].total = pair.y;
                UNROLL for (int j = 0; j < PAIRS; ++j) {
                    if (64 * j < p.pitch)
                        loaded[n].sum.pair[j] = from[32 * j + int(at.lane)];
                }
            }
        }
        UNROLL for (int n = 0; n < AHEAD; ++n) merge(into, loaded[n]);
    }
}

// Thread t finishes elements t, t + threads and so on. `gates` holds their gates' bits.
template <int Simds>
inline void write_row(constant AttentionParams &p, Partial own, thread const uint *gates,
                      device uchar *y, long first, threadgroup FinishMemory<Simds> &memory,
                      Place at) {
    UNROLL for (int j = 0; j < PAIRS; ++j) {
        memory.sums[at.simd][32 * j + int(at.lane)] = own.sum.pair[j];
    }
    if (at.lane == 0u)
        memory.stats[at.simd] = float2(own.top, own.total);
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const float2 stats = at.lane < uint(Simds) ? memory.stats[at.lane] : float2(NO_SCORE, 0.0f);
    const float weight = exp2(stats.x - simd_max(stats.x)), total = simd_sum(weight * stats.y);
    UNROLL for (int n = 0; n * 32 * Simds < MAX_HEAD_DIM; ++n) {
        const int element = n * 32 * Simds + int(at.index);
        float sum = 0.0f;
        UNROLL for (int simd = 0; simd < Simds; ++simd) {
            const threadgroup float *part = (const threadgroup float *)memory.sums[simd];
            sum = fma(simd_shuffle(weight, ushort(simd)), part[element % MAX_HEAD_DIM], sum);
        }
        const float closed = p.gate.present ? exp(-from_bits(gates[n], p.gate.dtype)) : 0.0f;
        if (element < p.dim)
            store_any(y, p.y.dtype, first + element,
                      total == 0.0f ? 0.0f : sum / fma(total, closed, total));
    }
}

// The grid is [sequences, min(max_tokens, span), heads], with kv_heads more heads if `stepping`.
template <int Simds>
KERNEL void attention_finish(constant AttentionParams &p, const device uchar *q,
                             const device uchar *k, const device uchar *v, const device uchar *gate,
                             const device float *frequencies, const device uchar *q_norm,
                             const device uchar *k_norm, const device int *start_pos,
                             const device int *page_table, const device int *offsets,
                             const device int *lengths, const device int *slots,
                             const device float *sums, const device float *stats,
                             device uchar *key_cache, device uchar *value_cache, device uchar *y,
                             threadgroup FinishMemory<Simds> &memory, Place at) {
    // The last SIMD groups take the new keys, since the first have the splits of a short cache.
    const int head = int(at.group.z), first_new = Simds - 1 - int(at.simd);
    const bool has_new = p.stepping && first_new < p.batch.max_tokens;
    Rope q_rope, k_rope;
    if (has_new) {
        q_rope = fetch_rope(p, frequencies, q_norm, p.q_norm, at);
        k_rope = fetch_rope(p, frequencies, k_norm, p.k_norm, at);
    }
    const Chunk chunk =
        chunk_at(p, start_pos, offsets, lengths, slots, int(at.group.x), int(at.lane));
    const Sequence tokens = chunk.tokens;
    const Splits splits = splits_of(p, chunk);
    const int i = splits.first + int(at.group.y), token = tokens.start + i;

    if (head >= p.heads) {
        if (i < splits.last && first_new == 0) {
            const Entry entry = entry_at(p, k, v, page_table, k_rope, chunk, i, head - p.heads, at);
            store_entry(p, key_cache, value_cache, entry, head - p.heads, at);
        }
        return;
    }

    const int stride = clamped(p.batch.max_tokens, 1, p.span);
    const int end = min(tokens.end, p.first_token + p.span);
    for (int t = max(tokens.begin, p.first_token) + int(at.group.y); t < end; t += stride) {
        const bool outside = t < tokens.start || t >= tokens.start + tokens.length;
        for (int element = int(at.index); outside && element < p.dim; element += 32 * Simds)
            store_any(y, p.y.dtype, head_at(p.y, tokens.row, t, head) + element, 0.0f);
    }
    if (i >= splits.last)
        return;

    uint gates[(MAX_HEAD_DIM + 32 * Simds - 1) / (32 * Simds)];
    UNROLL for (int n = 0; n * 32 * Simds < MAX_HEAD_DIM; ++n) {
        const int element = n * 32 * Simds + int(at.index);
        gates[n] = load_bits(gate, p.gate.dtype, head_at(p.gate, tokens.row, token, head) + element,
                             p.gate.present && element < p.dim);
    }
    const int kv_head = int(uint(head) / uint(p.group));
    Partial own = no_keys();
    const Keys seen = visible_keys(p, chunk, i);
    const int from = max(seen.begin - chunk.start, 0) + first_new;
    ROLLED for (int j = from; has_new && j < seen.end - chunk.start; j += Simds) {
        const HeadBits bits =
            fetch_head(p, q, p.q, head_at(p.q, tokens.row, token, head), p.turned, at);
        const Entry entry = entry_at(p, k, v, page_table, k_rope, chunk, j, kv_head, at);
        const int precision = p.narrow_queries ? p.key_cache.dtype : FLOAT32;
        const Head query =
            decoded(encoded(query_of(p, bits, q_rope, chunk, i, at), precision), precision);
        const Partial one = {decoded(entry.value, p.value_cache.dtype),
                             simd_sum(dot_part(query, decoded(entry.key, p.key_cache.dtype))),
                             1.0f};
        if (entry.cell.page >= 0)
            merge(own, one);
    }
    const int first = partial_at(p, chunk, kv_head, i, head - kv_head * p.group);
    merge_splits<Simds>(p, sums, stats, first, splits.count, own, at);
    write_row<Simds>(p, own, gates, y, head_at(p.y, tokens.row, token, head), memory, at);
}

// Exact top-k. Every grid is [rows, parts, outer].
#include "params.h"
#include "topk_buckets.h"
#include "topk_merge.h"
#include "visible.h"

#define SHORT_ROW 512u

inline uint row_length(constant TopkParams &p, const device int *lengths, Place at) {
    if (!p.lengths.present)
        return uint(p.length);
    const int given = lengths[at.group.z * p.lengths.stride[0] + at.group.x * p.lengths.stride[1]];
    return uint(visible_length(given, p.first_row + int(at.group.x), p.ratio, p.length));
}

// Parts past a row's length get no list.
inline uint listed_parts(constant TopkParams &p, uint length) {
    return (length + uint(p.part_length) - 1u) / uint(p.part_length);
}

inline long row_start(constant Operand &array, Place at) {
    return at.group.z * array.stride[0] + at.group.x * array.stride[1];
}

inline void store_ranked(constant TopkParams &p, device float *values, device int *indices,
                         uint rank, Ranked ranked, Place at) {
    if (p.values.present)
        values[row_start(p.values, at) + at.group.y * p.values.stride[2] +
               rank * p.values.stride[3]] = ranked.value;
    indices[row_start(p.indices, at) + at.group.y * p.indices.stride[2] +
            rank * p.indices.stride[3]] = ranked.index < 0 ? -1 : ranked.index + p.offset;
}

// In stage TOPK_LISTS, `origins` has each score's own index.
template <int Buckets>
KERNEL void topk_select(constant TopkParams &p, const device uchar *scores,
                        const device int *origins, const device int *lengths, device float *values,
                        device int *indices, threadgroup TopkMemory<Buckets> &memory, Place at) {
    const uint k = uint(p.k), begin = at.group.y * uint(p.part_length);
    uint length = row_length(p, lengths, at);
    if (p.stage == TOPK_PARTS) {
        if (begin >= length)
            return;
        length = min(length - begin, uint(p.part_length));
    } else if (p.stage == TOPK_LISTS) {
        length = listed_parts(p, length) * k;
    }
    const long start = row_start(p.scores, at) + begin;
    const Row row = make_row(scores, p.scores.dtype, start, length, at);
    if (p.stage == TOPK_LISTS && length == k) { // a long cache that is still nearly empty
        for (uint rank = at.index; rank < k; rank += TOPK_THREADS) {
            Ranked ranked = {-INFINITY, origins[start + rank]};
            if (ranked.index >= 0)
                ranked.value = load_any(row.base, FLOAT32, long(rank));
            store_ranked(p, values, indices, rank, ranked, at);
        }
        return;
    }
    const uint count = select_entries<Buckets>(row, k, memory, at);

    for (uint rank = at.index; rank < k; rank += TOPK_THREADS) {
        // Lists are padded with NaN, which the second stage will not choose.
        Ranked ranked = {p.stage == TOPK_PARTS ? as_type<float>(NAN_BITS) : -INFINITY, -1};
        if (rank < count) {
            const uint key = entry_key(memory.entries[rank]);
            const uint index = entry_index(memory.entries[rank]);
            // A key has lost the sign of a zero.
            ranked.value =
                key == KEY_OF_ZERO ? load_any(row.base, row.dtype, long(index)) : key_score(key);
            ranked.index = p.stage == TOPK_LISTS ? origins[start + index] : int(begin + index);
        }
        store_ranked(p, values, indices, rank, ranked, at);
    }
}

// Stage TOPK_LISTS for at most 32 lists of at most 32, by one SIMD group per row.
KERNEL void topk_merge_lists(constant TopkParams &p, const device float *scores,
                             const device int *origins, const device int *lengths,
                             device float *values, device int *indices, Place at) {
    const long start = row_start(p.scores, at);
    const uint parts = listed_parts(p, row_length(p, lengths, at));
    const Ranked ranked = topk_merge(scores + start, origins + start, parts, uint(p.k), at.lane);
    if (at.lane < uint(p.k))
        store_ranked(p, values, indices, at.lane, ranked, at);
}

// For k up to 32 and rows up to SHORT_ROW, where a whole threadgroup would mostly wait: one SIMD
// group takes the best that is left, k times.
KERNEL void topk_short(constant TopkParams &p, const device uchar *scores,
                       const device int *lengths, device float *values, device int *indices,
                       Place at) {
    const uint length = row_length(p, lengths, at);
    const long start = row_start(p.scores, at);
    uint keys[SHORT_ROW / 32u];
    UNROLL for (uint i = 0u; i < SHORT_ROW / 32u; ++i) {
        const uint index = 32u * i + at.lane;
        keys[i] = index < length ? order_key(load_any(scores, p.scores.dtype, start + index)) : 0u;
    }
    Ranked ranked = {-INFINITY, -1};
    for (uint rank = 0u; rank < uint(p.k); ++rank) {
        uint key = 0u, where = 0u;
        UNROLL for (uint i = 0u; i < SHORT_ROW / 32u; ++i) {
            where = keys[i] > key ? i : where;
            key = max(key, keys[i]);
        }
        const Entry mine = make_entry(key, 32u * where + at.lane), best = simd_largest(mine);
        if (at.lane == rank && best >= LOWEST_ENTRY)
            ranked.index = int(entry_index(best));
        where = mine == best ? where : SHORT_ROW;
        UNROLL for (uint i = 0u; i < SHORT_ROW / 32u; ++i) keys[i] = i == where ? 0u : keys[i];
    }
    if (ranked.index >= 0)
        ranked.value = load_any(scores, p.scores.dtype, start + ranked.index);
    if (at.lane < uint(p.k))
        store_ranked(p, values, indices, at.lane, ranked, at);
}

// dflash2_select after its top-k. selector_edges makes every choice that a lane could face: one for
// each position and each candidate before it. selector_walk then follows the choices.
#include "params.h"
#include "sampling/settings.h"
#include "topk/topk_merge.h"

// A SIMD group scores TILE predecessors against TILE successors, and a threadgroup has TILE of
// them.
enum SelectorSizes { TILE = 4 };

struct EdgesShared {
    int previous[MAX_CANDIDATES];
    int next[MAX_CANDIDATES];
    float unary[MAX_CANDIDATES];
    float edges[TILE][MAX_CANDIDATES];
};

// Four adjacent columns of a row in any layout, and zeros past its end.
template <typename T>
inline float4 gather4(const device T *row, long stride, int column, int rank) {
    float x[4];
    for (int i = 0; i < 4; ++i)
        x[i] = column + i < rank ? to_float(row[(column + i) * stride]) : 0.0f;
    return float4(x[0], x[1], x[2], x[3]);
}

// Adds this thread's share of a tile's products, for columns from `column` on. A token of -1 reads
// row 0, and its scores are dropped later.
template <bool Aligned, typename H, typename P, typename S>
inline void add_columns(constant SelectorParams &p, const device H *hidden,
                        const device P *predecessor, const device S *successor,
                        const thread int *from, const thread int *to, int column,
                        thread float *sums) {
    const float4 gate =
        Aligned ? load4(hidden + column) : gather4(hidden, p.hidden.stride[2], column, p.rank);
    float4 left[TILE], right[TILE];
    UNROLL for (int i = 0; i < TILE; ++i) {
        const device P *before = predecessor + max(from[i], 0) * p.predecessor.stride[0];
        const device S *after = successor + max(to[i], 0) * p.successor.stride[0];
        left[i] = Aligned ? load4(before + column)
                          : gather4(before, p.predecessor.stride[1], column, p.rank);
        right[i] =
            Aligned ? load4(after + column) : gather4(after, p.successor.stride[1], column, p.rank);
    }
    UNROLL for (int i = 0; i < TILE; ++i) {
        const float4 context = left[i] * gate;
        UNROLL for (int j = 0; j < TILE; ++j) {
            const float sum =
                fma(context.y, right[j].y, fma(context.x, right[j].x, sums[i * TILE + j]));
            sums[i * TILE + j] = fma(context.w, right[j].w, fma(context.z, right[j].z, sum));
        }
    }
}

// Halves the values that a thread holds, to Count, by trading the other half with a partner.
// Count is a template argument because an inner loop of varying length is not unrolled, and then
// every access to `sums` becomes a chain of selects.
template <int Count>
inline void fold(thread float *sums, Place at) {
    const bool upper = (at.lane & uint(2 * Count)) != 0;
    UNROLL for (int i = 0; i < Count; ++i) {
        const float low = sums[i], high = sums[i + Count];
        sums[i] = (upper ? high : low) + simd_shuffle_xor(upper ? low : high, ushort(2 * Count));
    }
}

// Sums 16 values over a SIMD group in 16 shuffles: lanes 2n and 2n + 1 get the total of value n.
inline float transposed_sum(thread float *sums, Place at) {
    fold<8>(sums, at);
    fold<4>(sums, at);
    fold<2>(sums, at);
    fold<1>(sums, at);
    return sums[0] + simd_shuffle_xor(sums[0], ushort(1));
}

struct Choice {
    int index; // -1 if the best score is not finite
    float confidence;
    float probability; // of this thread's candidate
};

// A SIMD group's choice among its threads' scores, none of which is NaN.
inline Choice choose(float score, float sharpness, float u, Place at) {
    const float best = simd_max(score);
    Choice choice = {-1, 0.0f, 0.0f};
    if (!isfinite(best))
        return choice;
    const int own = int(at.lane);
    choice.confidence = 1.0f / simd_sum(weight_of(score, best, LOG2_E));
    if (sharpness > 0.0f) {
        const float weight = weight_of(score, best, sharpness);
        choice.probability = weight / simd_sum(weight);
        const bool beyond = simd_prefix_inclusive_sum(choice.probability) > u && u < 1.0f;
        // The first beyond u ranks lowest; failing that, the last that can be drawn.
        const int rank = simd_min(choice.probability > 0.0f ? (beyond ? own : 63 - own) : 63);
        choice.index = rank < 32 ? rank : 63 - rank;
    } else {
        choice.index = simd_min(score == best ? own : 31);
        choice.probability = own == choice.index ? 1.0f : 0.0f;
    }
    return choice;
}

// The grid is (tiles of predecessors, positions, lanes). The partial lists are [rows, parts,
// width], `merged` is [rows, width], `choices` [rows, width] (an index, and the bits of a
// confidence), and `chances` [rows, width, width]. The only predecessor of position 0 is the
// anchor.
template <typename H, typename P, typename S>
KERNEL void selector_edges(constant SelectorParams &p, const device float *partial_values,
                           const device int *partial_indices, const device H *hidden,
                           const device P *predecessor, const device S *successor,
                           const device int *anchors, const device uchar *temperature,
                           const device uchar *uniforms, device int *merged, device int2 *choices,
                           device float *chances, threadgroup EdgesShared &shared, Place at) {
    const int lane = int(at.group.z), position = int(at.group.y), first = int(at.group.x) * TILE;
    const int own = int(at.lane);
    if (position == 0 && first > 0)
        return;
    const long row = long(lane) * p.drafts + position;

    const bool sampling = p.temperature.present && p.uniforms.present;
    const uint heat =
        load_bits(temperature, p.temperature.dtype, lane * p.temperature.stride[0], sampling);
    const uint u =
        load_bits(uniforms, p.uniforms.dtype,
                  lane * p.uniforms.stride[0] + position * p.uniforms.stride[1], sampling);
    // Merging the lists here, again in each threadgroup, takes less time than a dispatch would.
    if (at.simd == 1 && position == 0) {
        const int anchor = anchors[lane * p.anchors.stride[0]];
        shared.previous[own] = own == 0 && uint(anchor) < uint(p.vocabulary) ? anchor : -1;
    } else if (at.simd < 2) {
        const long lists = (row - long(at.simd)) * p.parts * p.width;
        const Ranked ranked =
            topk_merge(partial_values + lists, partial_indices + lists, p.parts, p.width, at.lane);
        const int token = own < p.width ? ranked.index : -1;
        if (at.simd == 1) {
            shared.previous[own] = token;
        } else {
            shared.next[own] = token;
            shared.unary[own] = ranked.value;
            if (first == 0 && own < p.width)
                merged[row * p.width + own] = token;
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    hidden += lane * p.hidden.stride[0] + position * p.hidden.stride[1];
    const bool aligned = p.hidden.aligned && p.predecessor.aligned && p.successor.aligned;
    for (int tile = int(at.simd) * TILE; tile < p.width; tile += TILE * TILE) {
        int from[TILE], to[TILE];
        float sums[TILE * TILE];
        UNROLL for (int i = 0; i < TILE * TILE; ++i) {
            from[i % TILE] = shared.previous[first + i % TILE];
            to[i % TILE] = shared.next[tile + i % TILE];
            sums[i] = 0.0f;
        }
        int column = own * 4;
        if (aligned) {
            // Two steps at once, so that rank 256 waits for memory only once.
            for (; column + 132 <= p.rank; column += 256) {
                add_columns<true>(p, hidden, predecessor, successor, from, to, column, sums);
                add_columns<true>(p, hidden, predecessor, successor, from, to, column + 128, sums);
            }
        }
        for (; column < p.rank; column += 128)
            add_columns<false>(p, hidden, predecessor, successor, from, to, column, sums);
        const float edge = transposed_sum(sums, at);
        if (own % 2 == 0)
            shared.edges[own / 2 / TILE][tile + own / 2 % TILE] = edge;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);

    const int before = first + int(at.simd);
    if (before >= p.width)
        return;
    const bool real = shared.previous[before] >= 0 && shared.next[own] >= 0;
    const float score = real ? shared.unary[own] + shared.edges[at.simd][own] : -INFINITY;
    const Choice choice =
        choose(isnan(score) ? -INFINITY : score, sharpness_of(from_bits(heat, p.temperature.dtype)),
               to_unit(from_bits(u, p.uniforms.dtype)), at);
    const long slot = row * p.width + before;
    if (own < p.width)
        chances[slot * p.width + own] = choice.probability;
    if (own == 0)
        choices[slot] = int2(choice.index, as_type<int>(choice.confidence));
}

struct WalkShared {
    int steps[MAX_ROWS * MAX_CANDIDATES];
};

// One threadgroup a lane. Each thread finds its own way to the position that it writes.
KERNEL void selector_walk(constant SelectorParams &p, const device int *merged,
                          const device int2 *choices, const device float *chances,
                          device int *tokens, device int *candidates, device float *probabilities,
                          device float *confidence, threadgroup WalkShared &shared, Place at) {
    const int lane = int(at.group.x), count = p.drafts * p.width;
    const long base = long(lane) * count;
    for (int n = int(at.index); n < count; n += int(at.threads))
        shared.steps[n] = n == 0 || n >= p.width ? choices[base + n].x : -1;
    threadgroup_barrier(mem_flags::mem_threadgroup);

    for (int n = int(at.index); n < count; n += int(at.threads)) {
        const int position = n / p.width, which = n - position * p.width;
        const int candidate = merged[base + n];
        int before = 0;
        for (int step = 0; step < position && before >= 0; ++step)
            before = shared.steps[step * p.width + before];
        const int slot = position * p.width + max(before, 0);
        const int chosen = before >= 0 ? shared.steps[slot] : -1;
        const float chance = chances[(base + slot) * p.width + which];
        const float sure = as_type<float>(choices[base + slot].y);

        candidates[lane * p.candidates.stride[0] + position * p.candidates.stride[1] +
                   which * p.candidates.stride[2]] = candidate;
        probabilities[lane * p.probabilities.stride[0] + position * p.probabilities.stride[1] +
                      which * p.probabilities.stride[2]] = chosen >= 0 ? chance : 0.0f;
        if (which == max(chosen, 0)) {
            tokens[lane * p.tokens.stride[0] + position * p.tokens.stride[1]] =
                chosen >= 0 ? candidate : -1;
            confidence[lane * p.confidence.stride[0] + position * p.confidence.stride[1]] =
                chosen >= 0 ? sure : 0.0f;
        }
    }
}

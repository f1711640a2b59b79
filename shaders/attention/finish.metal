// Merges the partial results of each row, and applies the sink and the gate.
#include "common/strided_floats.h"
#include "splits.h"

// Four elements of a row's weighted values.
struct Partial {
    float4 sum;
    float top, total;
};

inline Partial rescaled(Partial x, float top) {
    const float weight = exp2(x.top - top);
    return {x.sum * weight, top, x.total * weight};
}

// Merges runs of FINISH_AHEAD partial results, from `first`, `first + step` and so on, below `end`.
template <int Dim>
inline Partial merged(constant AttentionParams &p, const device float *sums,
                      const device float *stats, int first, int step, int end) {
    Partial own;
    own.sum = float4(0.0f);
    own.top = NO_SCORE;
    own.total = 0.0f;
    ROLLED for (; first < end; first += step) {
        const device float2 *own_stats = (const device float2 *)stats + first;
        const device float *own_sums = sums + first * PITCH;
        Partial loaded[FINISH_AHEAD];
        float top = own.top;
        UNROLL for (int n = 0; n < FINISH_AHEAD; ++n) {
            float2 both = float2(NO_SCORE, 0.0f);
            loaded[n].sum = float4(0.0f);
            if (n < end - first) {
                both = as_type<float2>(fetch_bytes<8>(own_stats + n).xy);
                loaded[n].sum = as_type<float4>(fetch_bytes<16>(own_sums + n * PITCH));
            }
            loaded[n].top = both.x;
            loaded[n].total = both.y;
        }
        issue_fetches();
        UNROLL for (int n = 0; n < FINISH_AHEAD; ++n) top = max(top, loaded[n].top);
        own = rescaled(own, top);
        UNROLL for (int n = 0; n < FINISH_AHEAD; ++n) {
            const Partial other = rescaled(loaded[n], top);
            own.sum += other.sum;
            own.total += other.total;
        }
    }
    return own;
}

// The grid is [spans of one token, the token's heads * pitch / 4 quads]. Lanes that are
// 32 >> way_shift apart share a quad, so no barrier is needed.
template <int Dim, bool Step>
KERNEL void attention_finish(constant AttentionParams &p, const device uchar *gate,
                             const device uchar *sinks, const device int *start_pos,
                             const device int *offsets, const device int *lengths,
                             const device int *slots, const device float *sums,
                             const device float *stats, device uchar *y, Place at) {
    const int abreast = 32 >> p.way_shift, way = int(at.lane) >> (5 - p.way_shift);
    const int simd = int(at.group.y * (at.threads / 32u) + at.simd);
    const int column = 4 * (simd * abreast + (int(at.lane) & (abreast - 1)));
    const int head = USUAL ? int(uint(column) / uint(Dim)) : column >> ctz(uint(p.pitch));
    const int element = column & (PITCH - 1);
    const Span span =
        Step ? step_at(at) : span_at(p.batch, offsets, int(at.group.x), 1, p.batch.tokens, at);
    const int left = way == 0 && head < p.heads && span.token < p.batch.tokens ? DIM - element : 0;
    const long gate_at = head_at(p.gate, span.row, span.token, head) + element;
    uint4 gates = uint4(0u);
    if (USUAL && p.gate.present && left > 0)
        gates = *(const device uint4 *)((const device float *)gate + gate_at);
    UNROLL for (int i = 0; !USUAL && i < 4; ++i) {
        gates[i] = load_bits(gate, p.gate.dtype, gate_at + i, p.gate.present && i < left);
    }
    const Chunk chunk =
        known<Dim>(chunk_at(p, start_pos, offsets, lengths, slots, span.sequence, int(at.lane)));
    const bool live = span.first >= 0 && span.first < chunk.tokens.length && head < p.heads;
    const int first = live ? row_number(p, span, 0, head) * (p.splits + p.stepping) : 0;
    const int end = live ? first + partials_of(p, chunk) : 0;
    Partial own = merged<Dim>(p, sums + element, stats, first + way * FINISH_AHEAD,
                              FINISH_AHEAD << p.way_shift, end);

    float top = own.top;
    ROLLED for (int distance = abreast; distance < 32; distance *= 2) {
        top = max(top, simd_shuffle_xor(top, ushort(distance)));
    }
    own = rescaled(own, top);
    ROLLED for (int distance = abreast; distance < 32; distance *= 2) {
        own.sum += simd_shuffle_xor(own.sum, ushort(distance));
        own.total += simd_shuffle_xor(own.total, ushort(distance));
    }
    if (left <= 0 || span.token >= chunk.tokens.end)
        return;
    float4 x = own.sum * fast::divide(1.0f, with_sink(p, sinks, head, top, own.total));
    UNROLL for (int i = 0; p.gate.present && i < 4; ++i) {
        x[i] *= opening(from_bits(gates[i], USUAL ? FLOAT32 : p.gate.dtype));
    }
    UNROLL for (int i = 0; i < 4; ++i) x[i] = own.total == 0.0f ? 0.0f : x[i];
    store_quad<USUAL ? FLOAT32 : ANY_FLOAT>(
        y, p.y.dtype, head_at(p.y, span.row, span.token, head) + element, 1, x, left);
}

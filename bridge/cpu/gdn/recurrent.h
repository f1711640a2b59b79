// The delta rule, token by token. A step projects the state on k and q, and then updates it:
//
//     delta = beta (v - decay S^T k);   o = scale (decay S^T q + (k . q) delta)
//     S = decay S + k delta^T
//
// The projection mostly waits for memory and the update for stores, so each update is put off, and
// made in one sweep with the next projection, whether that is of the same head or of another.
//
// Every sum runs in an order set by K and the state's layout alone. So decoding, verifying and
// committing give the same bits, however the tokens are divided among calls and threads.
#pragma once

#include "block.h"

namespace {

// A state as lines of adjacent floats, which run along V or along K.
struct Lines {
    float *data;
    int64_t pitch;
};

// Whether lines must run along K. An axis of length 1 has stride 0, and will do as the inner one.
inline bool has_keys_inner(const Operand &state, int value_dim) {
    return state.stride[3] != 1 && value_dim != 1;
}

// `head` has a row for each key.
inline Lines lines_of(const Grid &head, bool keys_inner) {
    return {reinterpret_cast<float *>(head.data), keys_inner ? head.column : head.row};
}

// One pass over the lines: to = decay from + update_k delta^T, and `next` projected on k and q.
struct Sweep {
    Lines from, to, next;
    float decay;
    float *update_k, *delta;
    const float *k, *q;
    float *with_k, *with_q;
    int key_dim, value_dim;
    uintptr_t ahead; // where prefetching has got to
    int64_t ahead_step;
};

enum class Work {
    UPDATE,
    PROJECT,
    BOTH,
    CHAINED, // both, and `next` is `to`
};

constexpr int SWEEP_LINES = 4;

template <bool WHOLE>
MRT_INLINE F32 load_part(const float *at, int64_t count) {
    return WHOLE ? load(at) : load_few(at, count);
}

// Visits vector i of N lines: `change(r, old)` gives line r's new value, and `project(r, x)` takes
// it, or the other state's.
template <Work WORK, int N, bool WHOLE, typename Change, typename Project>
MRT_INLINE void visit(Sweep &s, int64_t i, int64_t count, const Change &change,
                      const Project &project) {
    if (WORK == Work::CHAINED) {
        __builtin_prefetch(reinterpret_cast<const void *>(s.ahead), 0, 2);
        s.ahead += s.ahead_step;
    } else if (WORK != Work::UPDATE) {
        // The next lines, in the order of their addresses if they are dense.
        MRT_UNROLL
        for (int b = 0; b < N * LANES; b += 16)
            __builtin_prefetch(reinterpret_cast<const float *>(s.ahead) + N * i + b);
    }
    MRT_UNROLL
    for (int r = 0; r < N; ++r) {
        if (WORK == Work::PROJECT || WORK == Work::BOTH)
            project(r, in_register(load_part<WHOLE>(s.next.data + r * s.next.pitch + i, count)));
        if (WORK == Work::PROJECT)
            continue;
        const F32 x = change(r, load_part<WHOLE>(s.from.data + r * s.from.pitch + i, count));
        float *to = s.to.data + r * s.to.pitch + i;
        WHOLE ? store(to, x) : store_few(to, x, count);
        if (WORK == Work::CHAINED)
            project(r, WHOLE ? x : F32(I32(x) & first_lanes(count)));
    }
}

// Lines first..first + N, which run along V. Each column's sums wait in memory for the next lines.
template <Work WORK, int N>
MRT_INLINE void sweep_value_lines(Sweep &s, int first) {
    F32 update_k[N], k[N], q[N];
    MRT_UNROLL
    for (int r = 0; r < N; ++r) {
        update_k[r] = WORK == Work::PROJECT ? F32{} : splat(s.update_k[first + r]);
        k[r] = WORK == Work::UPDATE ? F32{} : splat(s.k[first + r]);
        q[r] = WORK == Work::UPDATE ? F32{} : splat(s.q[first + r]);
    }
    for_vectors(s.value_dim, [&](int64_t i, auto whole) MRT_INLINE_LAMBDA {
        const F32 delta = load(s.delta + i);
        F32 with_k = load(s.with_k + i), with_q = load(s.with_q + i);
        visit<WORK, N, whole.value>(
            s, i, s.value_dim - i,
            [&](int r, F32 x) { return mul_add(delta, update_k[r], x * s.decay); },
            [&](int r, F32 x) {
                with_k = mul_add(x, k[r], with_k);
                with_q = mul_add(x, q[r], with_q);
            });
        if (WORK != Work::UPDATE) {
            store(s.with_k + i, with_k);
            store(s.with_q + i, with_q);
        }
    });
}

// Stores the sum of the lanes of each of N <= 4 vectors, and zeros up to four floats.
template <int N>
MRT_INLINE void store_sums(float *at, const F32 (&vectors)[N]) {
    F32 x[4] = {};
    MRT_UNROLL
    for (int r = 0; r < N; ++r)
        x[r] = vectors[r];
#if defined(MRT_ISA_AVX2)
    const F32 sums = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    store_bits(at, _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1));
#elif defined(MRT_ISA_NEON)
    const auto pairs = [](F32 a, F32 b) { return F32(vpaddq_f32(float32x4_t(a), float32x4_t(b))); };
    store(at, pairs(pairs(x[0], x[1]), pairs(x[2], x[3])));
#else
    transpose_quads(x);
    store(at, (x[0] + x[1]) + (x[2] + x[3]));
#endif
}

// Lines first..first + N, which run along K.
template <Work WORK, int N>
MRT_INLINE void sweep_key_lines(Sweep &s, int first) {
    F32 delta[N], with_k[N] = {}, with_q[N] = {};
    MRT_UNROLL
    for (int r = 0; r < N; ++r)
        delta[r] = splat(s.delta[first + r]);
    for_vectors(s.key_dim, [&](int64_t i, auto whole) MRT_INLINE_LAMBDA {
        const F32 update_k = load(s.update_k + i), k = load(s.k + i), q = load(s.q + i);
        visit<WORK, N, whole.value>(
            s, i, s.key_dim - i,
            [&](int r, F32 x) { return mul_add(update_k, delta[r], x * s.decay); },
            [&](int r, F32 x) {
                with_k[r] = mul_add(x, k, with_k[r]);
                with_q[r] = mul_add(x, q, with_q[r]);
            });
    });
    if (WORK != Work::UPDATE) {
        store_sums(s.with_k + first, with_k);
        store_sums(s.with_q + first, with_q);
    }
}

template <Work WORK, bool KEYS_INNER, int N>
MRT_INLINE void sweep_lines(Sweep &s, int first) {
    if (WORK != Work::CHAINED)
        s.ahead = uintptr_t(s.next.data) + N * s.next.pitch * sizeof(float);
    KEYS_INNER ? sweep_key_lines<WORK, N>(s, first) : sweep_value_lines<WORK, N>(s, first);
    if (WORK != Work::UPDATE)
        s.next.data += N * s.next.pitch;
    if (WORK != Work::PROJECT)
        s.from.data += N * s.from.pitch, s.to.data += N * s.to.pitch;
}

// Returns where prefetching has got to. With one pitch for all three states, addresses need few
// enough registers.
template <Work WORK, bool KEYS_INNER>
MRT_NOINLINE uintptr_t sweep(const Sweep &plan) {
    Sweep s = plan;
    if (WORK == Work::BOTH)
        s.from.pitch = s.to.pitch = s.next.pitch;
    const int lines = KEYS_INNER ? s.value_dim : s.key_dim;
    int first = 0;
    for (; first + SWEEP_LINES <= lines; first += SWEEP_LINES)
        sweep_lines<WORK, KEYS_INNER, SWEEP_LINES>(s, first);
    for (; first < lines; ++first)
        sweep_lines<WORK, KEYS_INNER, 1>(s, first);
    return s.ahead;
}

// One thread's steps. A state may be read or written by other means only after `finish`.
class Stepper {
  public:
    Stepper(Arena &arena, int key_dim, int value_dim, bool keys_inner) : keys_inner(keys_inner) {
        s.key_dim = key_dim;
        s.value_dim = value_dim;
        s.update_k = arena.take<float>(MAX_KEY_DIM);
        s.delta = arena.take<float>(value_dim + LANES);
        s.with_k = arena.take<float>(value_dim + LANES);
        s.with_q = arena.take<float>(value_dim + LANES);
    }

    // Takes token t from state `from`, and leaves the new state in `to` unless that is null.
    void step(const Block &b, int t, Lines from, Lines to) {
        s.k = b.k + t * KEY_PITCH;
        s.q = b.q + t * KEY_PITCH;
        s.next = from;
        for (int c = 0; c < s.value_dim; c += LANES) {
            store(s.with_k + c, F32{});
            store(s.with_q + c, F32{});
        }
        const float overlap = dot(s.k, s.q, s.key_dim), decay = b.decay[t], beta = b.beta[t];
        project();

        const float *v = b.v + t * b.value_pitch, *with_k = s.with_k, *with_q = s.with_q;
        float *o = b.o + t * b.value_pitch, *deltas = s.delta;
        const float scale = b.scale;
        for (int c = 0, end = s.value_dim; c < end; c += LANES) {
            const F32 delta = mul_add(load(with_k + c), -decay, load(v + c)) * beta;
            store(deltas + c, delta);
            store(o + c, mul_add(delta, overlap, load(with_q + c) * decay) * scale);
        }
        __builtin_memcpy(s.update_k, s.k, round_up(s.key_dim, LANES) * sizeof(float));
        s.from = from;
        s.to = to;
        s.decay = decay;
    }

    void finish() {
        s.k = s.q = s.update_k; // unused
        if (s.to.data)
            run<Work::UPDATE>();
        s.to.data = nullptr;
    }

  private:
    // While a head takes several tokens, memory is idle: these sweeps fetch what follows the head.
    static constexpr int FETCHING_SWEEPS = 4;

    template <Work WORK>
    void run() {
        s.ahead = keys_inner ? sweep<WORK, true>(s) : sweep<WORK, false>(s);
    }

    void project() {
        if (s.to.data == s.next.data) {
            const int bytes = SWEEP_LINES * sizeof(F32);
            s.ahead_step = chained++ < FETCHING_SWEEPS ? bytes / FETCHING_SWEEPS : 0;
            return run<Work::CHAINED>();
        }
        chained = 0;
        if (s.to.data && s.from.pitch == s.next.pitch && s.to.pitch == s.next.pitch)
            return run<Work::BOTH>();
        if (s.to.data)
            run<Work::UPDATE>();
        run<Work::PROJECT>();
    }

    Sweep s = {};
    bool keys_inner;
    int64_t chained = 0; // sweeps since the head changed
};

} // namespace

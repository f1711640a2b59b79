// The inner loop of the recurrent form: one pass over a state's lines that updates them, projects
// them, or does both.
#pragma once

#include "grid.h"

// A state as lines of adjacent floats, which run along V or along K.
struct Lines {
    float *data;
    int64_t pitch;
};

// to = decay from + update_k delta^T;  with_k += next^T k;  with_q += next^T q.
struct Sweep {
    Lines from, to, next;
    float decay;
    float *update_k, *delta;
    const float *k, *q;
    float *with_k, *with_q;
    int key_dim, value_dim;
    uintptr_t idle_fetch; // what a chained sweep, which misses no cache, prefetches
    int64_t idle_step;    // bytes for each FETCH_FLOATS of a group
};

enum class Work {
    UPDATE,
    PROJECT,
    BOTH,    // all three states have one pitch, so that their addresses fit the registers
    CHAINED, // both, and `next` is `to`
};

template <bool VALUE>
struct Flag {
    static constexpr bool value = VALUE;
};

constexpr int GROUP_LINES = 4;
constexpr int FETCH_FLOATS = 16; // a cache line

// Lines first, first + gap, ... are worked on together. Memory serves several distant streams
// faster than one.
struct Group {
    int64_t first, gap;

    // The first group of the lines from `first` on. The gap avoids powers of two, at which the
    // streams would compete for cache sets.
    static constexpr Group starting(int64_t first, int lines) {
        const int64_t gap = (lines - first) / GROUP_LINES;
        return {first, gap > 0 && gap % 4 == 0 ? gap - 2 : gap};
    }
};

// Goes along a group's N lines. For each vector i, `visit(i, each)` calls each(change, project),
// where change(r, old) gives line r's new value and project(r, x) takes in the projected state's.
template <Work WORK, int N, typename Visit>
MRT_INLINE void walk(Sweep &s, Group group, Group upcoming, int64_t length, const Visit &visit) {
    const auto start = [&](const Lines &lines) { return lines.data + group.first * lines.pitch; };
    const float *from = WORK == Work::PROJECT ? nullptr : start(s.from);
    float *to = WORK == Work::PROJECT ? nullptr : start(s.to);
    const float *next = WORK == Work::UPDATE ? nullptr : start(s.next);
    const int64_t from_gap = group.gap * s.from.pitch, to_gap = group.gap * s.to.pitch;
    const int64_t next_gap = group.gap * s.next.pitch;

    const auto vector = [&](int64_t i, auto whole) MRT_INLINE_LAMBDA {
        const int64_t count = length - i;
        const auto read = [&](const float *at) {
            return whole.value ? load(at) : load_few(at, count);
        };
        visit(i, [&](const auto &change, const auto &project) MRT_INLINE_LAMBDA {
            MRT_UNROLL
            for (int r = 0; r < N; ++r) {
                if (WORK == Work::PROJECT || WORK == Work::BOTH)
                    project(r, in_register(read(next + r * next_gap + i)));
                if (WORK == Work::PROJECT)
                    continue;
                const F32 x = change(r, read(from + r * from_gap + i));
                float *target = to + r * to_gap + i;
                whole.value ? store(target, x) : store_few(target, x, count);
                if (WORK == Work::CHAINED)
                    project(r, whole.value ? x : F32(I32(x) & first_lanes(count)));
            }
        });
    };
    const int64_t pitch_bytes = s.next.pitch * int64_t(sizeof(float));
    const uintptr_t ahead = uintptr_t(s.next.data) + upcoming.first * pitch_bytes;
    const int64_t ahead_gap = upcoming.gap * pitch_bytes;
    const auto fetch = [&](int64_t i) MRT_INLINE_LAMBDA {
        if (WORK == Work::CHAINED) {
            prefetch(s.idle_fetch);
            s.idle_fetch += s.idle_step;
        } else if (WORK != Work::UPDATE) {
            MRT_UNROLL
            for (int r = 0; r < N; ++r)
                prefetch(ahead + r * ahead_gap + i * sizeof(float));
        }
    };

    int64_t i = 0;
    MRT_NO_UNROLL
    for (; N > 1 && i + FETCH_FLOATS <= length; i += FETCH_FLOATS) {
        fetch(i);
        MRT_UNROLL
        for (int j = 0; j < FETCH_FLOATS; j += LANES)
            vector(i + j, Flag<true>{});
    }
    if (i == length)
        return;
    fetch(i);
    for (; i + LANES <= length; i += LANES)
        vector(i, Flag<true>{});
    if (i < length)
        vector(i, Flag<false>{});
}

// Lines along V. Each column's sums wait in memory for the next group.
template <Work WORK, int N>
MRT_INLINE void sweep_value_lines(Sweep &s, Group group, Group upcoming) {
    F32 update_k[N], k[N], q[N];
    MRT_UNROLL
    for (int r = 0; r < N; ++r) {
        const int64_t line = group.first + r * group.gap;
        update_k[r] = splat(s.update_k[line]), k[r] = splat(s.k[line]), q[r] = splat(s.q[line]);
    }
    walk<WORK, N>(s, group, upcoming, s.value_dim, [&](int64_t i, auto each) MRT_INLINE_LAMBDA {
        const F32 delta = load(s.delta + i);
        F32 with_k = load(s.with_k + i), with_q = load(s.with_q + i);
        each([&](int r, F32 x) { return mul_add(delta, update_k[r], x * s.decay); },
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

// Stores the sum of the lanes of each of N <= 4 vectors.
template <int N>
MRT_INLINE void store_sums(float *at, int64_t stride, const F32 (&vectors)[N]) {
    F32 x[4] = {};
    MRT_UNROLL
    for (int r = 0; r < N; ++r)
        x[r] = vectors[r];
#if defined(MRT_ISA_AVX512)
    transpose_quads(x);
    F32 sums = (x[0] + x[1]) + (x[2] + x[3]);
    sums += permute(sums, sums, lane_index() ^ 8);
    sums += permute(sums, sums, lane_index() ^ 4);
#elif defined(MRT_ISA_AVX2)
    const F32 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    const __m128 sums = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
#elif defined(MRT_ISA_NEON)
    const auto pairs = [](F32 a, F32 b) { return F32(vpaddq_f32(float32x4_t(a), float32x4_t(b))); };
    const F32 sums = pairs(pairs(x[0], x[1]), pairs(x[2], x[3]));
#else
    transpose_quads(x);
    const F32 sums = (x[0] + x[1]) + (x[2] + x[3]);
#endif
    MRT_UNROLL
    for (int r = 0; r < N; ++r)
        at[r * stride] = sums[r];
}

// Lines along K.
template <Work WORK, int N>
MRT_INLINE void sweep_key_lines(Sweep &s, Group group, Group upcoming) {
    F32 delta[N], with_k[N] = {}, with_q[N] = {};
    MRT_UNROLL
    for (int r = 0; r < N; ++r)
        delta[r] = splat(s.delta[group.first + r * group.gap]);
    walk<WORK, N>(s, group, upcoming, s.key_dim, [&](int64_t i, auto each) MRT_INLINE_LAMBDA {
        const F32 update_k = load(s.update_k + i), k = load(s.k + i), q = load(s.q + i);
        each([&](int r, F32 x) { return mul_add(update_k, delta[r], x * s.decay); },
             [&](int r, F32 x) {
                 with_k[r] = mul_add(x, k, with_k[r]);
                 with_q[r] = mul_add(x, q, with_q[r]);
             });
    });
    if (WORK != Work::UPDATE) {
        store_sums(s.with_k + group.first, group.gap, with_k);
        store_sums(s.with_q + group.first, group.gap, with_q);
    }
}

template <Work WORK, bool KEYS_INNER, int N>
MRT_INLINE void sweep_group(Sweep &s, Group group, Group upcoming) {
    if constexpr (KEYS_INNER)
        sweep_key_lines<WORK, N>(s, group, upcoming);
    else
        sweep_value_lines<WORK, N>(s, group, upcoming);
}

// The groups from `section` on that have its gap.
template <Work WORK, bool KEYS_INNER>
MRT_INLINE Group sweep_section(Sweep &s, Group section, int lines) {
    const int64_t end = section.first + section.gap;
    const Group after = Group::starting(section.first + GROUP_LINES * section.gap, lines);
    const Group later = after.gap > 0 ? after : Group{lines, Group::starting(0, lines).gap};
    MRT_NO_UNROLL
    for (Group group = section; group.first < end; ++group.first)
        sweep_group<WORK, KEYS_INNER, GROUP_LINES>(
            s, group, group.first + 1 < end ? Group{group.first + 1, group.gap} : later);
    return after;
}

// If DIM is not 0, it is K, V and every pitch. Constant addresses save a tenth of the instructions.
template <Work WORK, bool KEYS_INNER, int DIM = 0>
MRT_NOINLINE void sweep(Sweep &shared) {
    Sweep s = shared; // so that no store seems to change it
    if (DIM)
        s.next.pitch = s.key_dim = s.value_dim = DIM;
    if (DIM || WORK == Work::BOTH)
        s.from.pitch = s.to.pitch = s.next.pitch;
    const int lines = KEYS_INNER ? s.value_dim : s.key_dim;
    Group section = Group::starting(0, lines);
    if constexpr (DIM != 0) {
        constexpr Group REST = Group::starting(GROUP_LINES * Group::starting(0, DIM).gap, DIM);
        static_assert(REST.first + GROUP_LINES * REST.gap == DIM);
        sweep_section<WORK, KEYS_INNER>(s, section, DIM);
        sweep_section<WORK, KEYS_INNER>(s, REST, DIM);
    } else {
        while (section.gap > 0)
            section = sweep_section<WORK, KEYS_INNER>(s, section, lines);
        for (; section.first < lines; ++section.first)
            sweep_group<WORK, KEYS_INNER, 1>(s, section, section);
    }
    shared.idle_fetch = s.idle_fetch;
}

// What every CPU kernel is given, by kernels/unit.cpp. The file kernels/FAMILY/NAME.cpp defines
//
//     mrt_status run(Cpu cpu, const MyParams &p, const void *x, float *y) { ... }
//
// The pointers are the op's arguments and then its results, null where absent or empty. A kernel
// that fails has written nothing.
#pragma once

#include "runtime.h"
#include "simd/vector_math.h"

namespace {

constexpr int64_t ceil_div(int64_t count, int64_t step) {
    return (count + step - 1) / step;
}
constexpr int64_t round_up(int64_t count, int64_t step) {
    return ceil_div(count, step) * step;
}
constexpr int64_t clamp(int64_t x, int64_t low, int64_t high) {
    return x < low ? low : x > high ? high : x;
}

struct Cpu {
    int threads;

    // How many threads to use for work that would take one thread about this long.
    int threads_for(double nanoseconds) const {
        constexpr double LEAST_SHARE_NS = 1500;
        return nanoseconds >= LEAST_SHARE_NS * threads ? threads
                                                       : max(1, int(nanoseconds / LEAST_SHARE_NS));
    }
};

// Calls body(parts, thread) on some of the threads below `threads`. Each takes numbers below
// `count` from mrt_cpu_next(parts), and so may carry work over from one part to the next.
template <typename Body>
void share_parts(int threads, int64_t count, const Body &body) {
    const mrt_cpu_task task = [](const void *context, mrt_cpu_parts *parts) {
        (*static_cast<const Body *>(context))(parts, parts->thread);
    };
    if (threads > 1 && count > 1)
        return mrt_cpu_parallel(threads, count, task, &body);
    mrt_cpu_parts all = {};
    all.end = count;
    task(&body, &all);
}

// Calls body(part, thread) for each part below `count`, with thread < `threads`. Which thread gets
// a part varies, so `thread` may only choose a slice of the workspace. A part should take a
// microsecond or more.
template <typename Body>
void parallel(int threads, int64_t count, const Body &body) {
    share_parts(threads, count, [&](mrt_cpu_parts *parts, int thread) {
        for (int64_t part; (part = mrt_cpu_next(parts)) >= 0;)
            body(part, thread);
    });
}

// Hands out consecutive arrays, each on cache lines of its own. Without memory it only measures.
class Arena {
  public:
    explicit Arena(void *memory = nullptr) : base(uintptr_t(memory)) {}

    template <typename T>
    T *take(int64_t count) {
        const size_t start = used;
        used += round_up(count * sizeof(T), MRT_CPU_LINE);
        return reinterpret_cast<T *>(base + start);
    }
    size_t size() const { return used; }

  private:
    uintptr_t base;
    size_t used = 0;
};

// A kernel's uninitialised working memory: one area for all its threads, and one for each. A kernel
// makes one Workspace, before it writes anything, and returns MRT_ERROR_ALLOCATION if it is false.
class Workspace {
  public:
    Workspace(size_t shared_bytes, int threads = 0, size_t bytes_each = 0)
        : first(round_up(shared_bytes, MRT_CPU_LINE)), step(round_up(bytes_each, MRT_CPU_LINE)),
          memory(static_cast<char *>(mrt_cpu_workspace(first + threads * step))) {}

    explicit operator bool() const { return memory != nullptr; }
    void *shared() const { return memory; }
    void *of(int thread) const { return memory + first + thread * step; }

  private:
    size_t first, step;
    char *memory;
};

// While one lives, this thread and the parts that it starts treat subnormal floats as zero, as
// Apple's GPUs do. Some processors take a hundred cycles over each subnormal operation.
struct FlushSubnormals {
    FlushSubnormals() { mrt_fp_set_mode(MRT_FP_FLUSH); }
    ~FlushSubnormals() { mrt_fp_set_mode(MRT_FP_IEEE); }
};

#ifdef MRT_NEEDS_DOT
constexpr bool NEEDS_DOT = true;
#else
constexpr bool NEEDS_DOT = false;
#endif

template <typename Function>
struct Signature;

template <typename Params, typename... Pointers>
struct Signature<mrt_status(Cpu, const Params &, Pointers...)> {
    using Function = mrt_status(Cpu, const Params &, Pointers...);

    template <Function *function, int... I>
    static mrt_status call(int threads, const void *params, void *const *pointers) {
        if constexpr (sizeof...(I) < sizeof...(Pointers))
            return call<function, I..., int(sizeof...(I))>(threads, params, pointers);
        else
            return function(Cpu{threads}, *static_cast<const Params *>(params),
                            static_cast<Pointers>(pointers[I])...);
    }

    template <Function *function>
    static constexpr mrt_cpu_kernel kernel() {
        static_assert(sizeof...(Pointers) < MRT_MAX_ARGUMENTS && sizeof(Params) <= MRT_MAX_BYTES);
        return {sizeof(Params), sizeof...(Pointers), call<function>, NEEDS_DOT};
    }
};

} // namespace

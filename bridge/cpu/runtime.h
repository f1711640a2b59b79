/* What the CPU back end and its kernels offer each other. All of it is built for the baseline
 * instruction set, so it may run on any processor. */
#ifndef METALRT_CPU_RUNTIME_H
#define METALRT_CPU_RUNTIME_H

#include "backend.h"

#include <pthread.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MRT_CPU_MAX_THREADS 256
#define MRT_CPU_LINE 128 /* Apple's cache line, and the pair of lines that x86 fetches together */

/* One kernel, built for one instruction set. It is constant data, so that no code of that set runs
 * before the processor has been checked. */
typedef struct mrt_cpu_kernel {
    size_t params_size;
    uint32_t pointer_count;
    mrt_status (*run)(int threads, const void *params, void *const *pointers);
    bool needs_dot; /* it may run only if mrt_cpu_has_dot() */
} mrt_cpu_kernel;

/* One thread's view of a job's parts. */
typedef struct mrt_cpu_parts {
    int64_t next, end; /* those that it has taken and not yet begun */
    int64_t first;     /* the rest belongs to the pool */
    int thread, threads, visited;
} mrt_cpu_parts;

/* Takes more parts from the pool, unless none is left. */
bool mrt_cpu_take(mrt_cpu_parts *parts);

/* The number of a part that no other thread gets, or -1 when there are no more. */
static inline int64_t mrt_cpu_next(mrt_cpu_parts *parts) {
    return parts->next < parts->end || mrt_cpu_take(parts) ? parts->next++ : -1;
}

/* Works until mrt_cpu_next gives -1. */
typedef void (*mrt_cpu_task)(const void *context, mrt_cpu_parts *parts);

/* Shares parts 0..count-1 among threads numbered below `threads`, in the caller's floating-point
 * mode, and returns when all are done. The caller is thread 0, and does all the work itself if the
 * pool is busy or cannot start. */
void mrt_cpu_parallel(int threads, int64_t count, mrt_cpu_task task, const void *context);

/* At least `size` bytes that belong to the calling thread until its next request, aligned to
 * MRT_CPU_LINE. NULL, with the error message set, if there is no memory. */
void *mrt_cpu_workspace(size_t size);
/* Frees the calling thread's, if it is larger than `keep`. */
void mrt_cpu_workspace_trim(size_t keep);
/* The total over all threads. */
uint64_t mrt_cpu_workspace_bytes(void);

/* Fills in the name, the memory and the thread count. */
mrt_status mrt_cpu_describe(mrt_device_info *info);
/* The memory that the system can give without swapping, or passing a control group's limit. */
uint64_t mrt_cpu_available(const mrt_device *device);
/* Lets a new thread run on all the cores that were counted. */
void mrt_cpu_place_workers(pthread_attr_t *attributes);
/* 2 if AVX-512 can be used, 1 if only AVX2, and otherwise 0. */
int mrt_cpu_avx_level(void);
/* Whether there is AVX-512 VNNI, or Arm's sdot. */
bool mrt_cpu_has_dot(void);

/* This thread's rounding, trapping and flushing. MRT_FP_IEEE is how a process starts. */
#if defined(__x86_64__)
enum { MRT_FP_IEEE = 0x1f80, MRT_FP_FLUSH = 0x9fc0 };

static inline uint32_t mrt_fp_mode(void) {
    uint32_t mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode & ~0x3fu; /* without the exception flags */
}

static inline void mrt_fp_set_mode(uint32_t mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}
#elif defined(__aarch64__)
enum { MRT_FP_IEEE = 0, MRT_FP_FLUSH = 1 << 24 };

static inline uint32_t mrt_fp_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return (uint32_t)mode;
}

static inline void mrt_fp_set_mode(uint32_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode) : "memory");
}
#else
enum { MRT_FP_IEEE = 0, MRT_FP_FLUSH = 0 };

static inline uint32_t mrt_fp_mode(void) {
    return 0;
}

static inline void mrt_fp_set_mode(uint32_t mode) {
    (void)mode;
}
#endif

#ifdef __cplusplus
}
#endif

#endif

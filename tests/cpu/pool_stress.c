/* Drives the thread pool and the workspace hard, for ThreadSanitizer to watch. */
#include "cpu/runtime.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

enum { CALLERS = 3, JOBS = 1500, MAX_THREADS = 9, MAX_PARTS = 200 };

static atomic_long parts_by_workers;

mrt_status mrt_backend_fail(mrt_status status, const char *format, ...) {
    (void)format;
    return status;
}

/* Nothing in it is atomic: only the pool orders these writes and the caller's reads. */
typedef struct job {
    int threads;
    bool slow;
    uint32_t fp_mode;
    int *runs_of_part, *parts_of_thread;
} job;

static void count_parts(const void *context, mrt_cpu_parts *parts) {
    const job *j = context;
    CHECK(parts->thread < j->threads && mrt_fp_mode() == j->fp_mode);
    for (int64_t part; (part = mrt_cpu_next(parts)) >= 0;) {
        j->runs_of_part[part]++;
        j->parts_of_thread[parts->thread]++;
        if (j->slow && part % 16 == 0)
            usleep(200); /* long enough for whoever waits to fall asleep */
    }
}

static void *call(void *argument) {
    unsigned seed = (unsigned)(uintptr_t)argument;
    for (int round = 0; round < JOBS; round++) {
        const int count = rand_r(&seed) % MAX_PARTS;
        const size_t size = (MAX_PARTS + MAX_THREADS + round * 100) * sizeof(int);
        int *memory = mrt_cpu_workspace(size);
        CHECK(memory && (uintptr_t)memory % MRT_CPU_LINE == 0);
        memset(memory, 0, (MAX_PARTS + MAX_THREADS) * sizeof(int));
        ((char *)memory)[size - 1] = 1;

        const job j = {1 + rand_r(&seed) % MAX_THREADS, rand_r(&seed) % 16 == 0,
                       round % 2 ? MRT_FP_FLUSH : MRT_FP_IEEE, memory, memory + MAX_PARTS};
        mrt_fp_set_mode(j.fp_mode);
        mrt_cpu_parallel(j.threads, count, count_parts, &j);
        for (int part = 0; part < MAX_PARTS; part++)
            CHECK(j.runs_of_part[part] == (part < count));
        atomic_fetch_add_explicit(&parts_by_workers, count - j.parts_of_thread[0],
                                  memory_order_relaxed);
        if (rand_r(&seed) % 16 == 0)
            usleep(rand_r(&seed) % 400);
    }
    CHECK(mrt_cpu_workspace(SIZE_MAX) == NULL);
    CHECK(mrt_cpu_workspace_bytes() > 0);
    return NULL;
}

int main(void) {
    pthread_t callers[CALLERS];
    for (uintptr_t i = 0; i < CALLERS; i++)
        CHECK(pthread_create(&callers[i], NULL, call, (void *)(i + 1)) == 0);
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i], NULL);
    CHECK(parts_by_workers > 0);
    CHECK(mrt_cpu_workspace_bytes() == 0); /* the callers have ended */
    return 0;
}

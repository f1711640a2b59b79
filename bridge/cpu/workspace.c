/* Working memory for kernels: one block per calling thread, which lasts until it is trimmed or the
 * thread ends. A kernel gives its workers slices of that block, so a worker never allocates. */
#include "runtime.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define GRAIN ((size_t)1 << 16)

/* A block starts with its own size, padded to a line. */
static pthread_key_t key;
static bool has_key;
static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static _Atomic uint64_t total;

static void release(void *block) {
    if (block)
        atomic_fetch_sub(&total, *(size_t *)block);
    free(block);
}

static void create_key(void) {
    has_key = pthread_key_create(&key, release) == 0;
}

void mrt_cpu_workspace_trim(size_t keep) {
    size_t *block = atomic_load(&total) > keep ? pthread_getspecific(key) : NULL;
    if (block && *block > keep) {
        pthread_setspecific(key, NULL);
        release(block);
    }
}

static size_t *grow(size_t size) {
    void *block;
    if (size > SIZE_MAX / 2)
        return NULL;
    mrt_cpu_workspace_trim(0);
    size = (size + MRT_CPU_LINE + GRAIN - 1) & ~(GRAIN - 1);
    if (posix_memalign(&block, MRT_CPU_LINE, size))
        return NULL;
    if (pthread_setspecific(key, block)) {
        free(block);
        return NULL;
    }
    *(size_t *)block = size;
    atomic_fetch_add(&total, size);
    return block;
}

void *mrt_cpu_workspace(size_t size) {
    pthread_once(&key_once, create_key);
    size_t *block = has_key ? pthread_getspecific(key) : NULL;
    if (has_key && (!block || *block - MRT_CPU_LINE < size))
        block = grow(size);
    if (block)
        return (char *)block + MRT_CPU_LINE;
    mrt_backend_fail(MRT_ERROR_ALLOCATION, "out of memory for a CPU workspace of %zu bytes", size);
    return NULL;
}

uint64_t mrt_cpu_workspace_bytes(void) {
    return atomic_load(&total);
}

/* The process's one thread pool.
 *
 * A job's parts are dealt out in equal runs, so that a repeated call finds its data in the same
 * core's cache. A thread works from the front of its own run, then from the back of the others'.
 * The caller offers the job to each worker and starts at once; when no part is left it withdraws
 * the offers that nobody has taken, so it never waits for a worker that is asleep or has no core.
 */
#include "runtime.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define SPIN_NS 100000 /* then a waiting thread sleeps */
#define YIELD_NS 5000  /* then it lets any other thread, such as PyTorch's, have its core */
#define STACK_BYTES (1 << 20)
#define MAX_ROUND (1 << 30) /* parts; both ends of a run must fit one atomic word */

enum phase { IDLE, OFFERED, WORKING };

typedef struct job {
    mrt_cpu_task task;
    const void *context;
    int64_t first;
    int threads;
    uint32_t fp_mode;
} job;

/* All that a worker needs to start is in the line on which it spins. */
typedef struct seat {
    _Alignas(MRT_CPU_LINE) atomic_int phase;
    atomic_int sleepers;
    _Atomic uint64_t run; /* the parts not yet taken: end << 32 | begin */
    job job;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} seat;

static seat seats[MRT_CPU_MAX_THREADS]; /* the first is the caller's */
static int seated = 1;                  /* guarded by `busy` */
static atomic_bool busy;
static pthread_once_t fork_watch = PTHREAD_ONCE_INIT;

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` does nothing on most cores */
#endif
}

static bool spin_until(seat *s, int phase) {
    for (int64_t start = 0, waited = 0; waited < SPIN_NS;) {
        for (int i = 0; i < 32; i++) {
            if (atomic_load_explicit(&s->phase, memory_order_acquire) == phase)
                return true;
            relax();
        }
#ifndef __APPLE__ /* where it lowers the thread's priority for a quantum (llama.cpp#3192) */
        if (waited > YIELD_NS)
            sched_yield();
#endif
        const int64_t now = now_ns();
        start = start ? start : now;
        waited = now - start;
    }
    return false;
}

/* Returns at the first signal, whatever the phase is by then: a worker that wakes too late for one
 * job should be spinning when the next one comes. */
static void sleep_unless(seat *s, int phase) {
    pthread_mutex_lock(&s->lock);
    atomic_fetch_add(&s->sleepers, 1);
    if (atomic_load(&s->phase) != phase)
        pthread_cond_wait(&s->changed, &s->lock);
    atomic_fetch_sub(&s->sleepers, 1);
    pthread_mutex_unlock(&s->lock);
}

static void await(seat *s, int phase) {
    while (!spin_until(s, phase))
        sleep_unless(s, phase);
}

static void wake(seat *s) {
    if (!atomic_load(&s->sleepers))
        return;
    pthread_mutex_lock(&s->lock); /* the sleeper is now either waiting or gone */
    pthread_mutex_unlock(&s->lock);
    pthread_cond_broadcast(&s->changed);
}

/* A part of a seat's run, or -1. */
static int64_t take(seat *s, bool from_front) {
    uint64_t run = atomic_load_explicit(&s->run, memory_order_relaxed);
    for (;;) {
        const uint32_t begin = (uint32_t)run, end = (uint32_t)(run >> 32);
        if (begin == end)
            return -1;
        const uint64_t rest = from_front ? run + 1 : run - ((uint64_t)1 << 32);
        if (atomic_compare_exchange_weak_explicit(&s->run, &run, rest, memory_order_relaxed,
                                                  memory_order_relaxed))
            return from_front ? begin : end - 1;
    }
}

bool mrt_cpu_take(mrt_cpu_parts *parts) {
    for (; parts->visited < parts->threads; parts->visited++) {
        seat *s = &seats[(parts->thread + parts->visited) % parts->threads];
        const int64_t part = take(s, parts->visited == 0);
        if (part >= 0) {
            parts->next = parts->first + part;
            parts->end = parts->next + 1;
            return true;
        }
    }
    return false;
}

static void work(const job *j, int thread) {
    /* A wake-up costs microseconds, so the threads share them out along a binary tree. */
    for (int child = 2 *thread + 1; child <= 2 *thread + 2 && child < j->threads; child++)
        wake(&seats[child]);
    mrt_cpu_parts parts = {.first = j->first, .thread = thread, .threads = j->threads};
    if (mrt_cpu_take(&parts))
        j->task(j->context, &parts);
}

static void *serve(void *argument) {
    seat *s = argument;
    for (;;) {
        await(s, OFFERED);
        int offered = OFFERED;
        if (!atomic_compare_exchange_strong(&s->phase, &offered, WORKING))
            continue;
        const job j = s->job;
        if (mrt_fp_mode() != j.fp_mode)
            mrt_fp_set_mode(j.fp_mode);
        work(&j, (int)(s - seats));
        atomic_store(&s->phase, IDLE);
        wake(s);
    }
    return NULL;
}

/* A forked child has none of the workers, and none of the other callers. */
static void forget_workers(void) {
    seated = 1;
    atomic_store(&busy, false);
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

/* Workers are detached and hold nothing, so they do not keep the process from exiting. */
static void start_workers(int threads) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes))
        return;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    mrt_cpu_place_workers(&attributes);
    sigset_t all, previous; /* signals are for the application's own threads */
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (pthread_t id; seated < threads; seated++) {
        seat *s = &seats[seated];
        *s = (seat){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
        if (pthread_create(&id, &attributes, serve, s))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
}

static void run_round(const job *j, uint64_t count) {
    /* Every run is set before any offer, since a worker may take from all of them. */
    for (int t = 0; t < j->threads; t++) {
        const uint64_t begin = count * t / j->threads, end = count * (t + 1) / j->threads;
        atomic_store_explicit(&seats[t].run, end << 32 | begin, memory_order_relaxed);
        seats[t].job = *j;
    }
    for (int t = 1; t < j->threads; t++)
        atomic_store(&seats[t].phase, OFFERED);
    work(j, 0);
    for (int t = 1; t < j->threads; t++) {
        int phase = OFFERED;
        if (!atomic_compare_exchange_strong(&seats[t].phase, &phase, IDLE) && phase != IDLE)
            await(&seats[t], IDLE);
    }
}

void mrt_cpu_parallel(int threads, int64_t count, mrt_cpu_task task, const void *context) {
    pthread_once(&fork_watch, watch_forks);
    threads = threads < count ? threads : (int)count;
    if (threads <= 1 || atomic_exchange_explicit(&busy, true, memory_order_acquire)) {
        task(context, &(mrt_cpu_parts){.end = count});
        return;
    }
    if (seated < threads)
        start_workers(threads);
    job j = {task, context, 0, threads < seated ? threads : seated, mrt_fp_mode()};
    for (; j.first < count; j.first += MAX_ROUND)
        run_round(&j, count - j.first < MAX_ROUND ? count - j.first : MAX_ROUND);
    atomic_store_explicit(&busy, false, memory_order_release);
}

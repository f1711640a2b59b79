// The GPU: one thread that runs command buffers as late, and as far out of order, as Metal may.
//
// It runs one only when the host waits, so that a missing wait shows. Metal does promise progress,
// so work that nobody has waited for in PATIENCE seconds is run as well.
#include "standin.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>

enum { PATIENCE = 3 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wanted = PTHREAD_COND_INITIALIZER, stepped = PTHREAD_COND_INITIALIZER;
static CommandBuffer *oldest;
static bool demand, busy;
static uint64_t steps;

int __real_pthread_cond_timedwait(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);

// Only fences order command buffers: every buffer is treated as if its hazards were untracked.
static bool must_follow(const CommandBuffer *work) {
    for (const CommandBuffer *earlier = oldest; earlier != work; earlier = earlier->later)
        if (earlier->updated && earlier->updated == work->awaited)
            return true;
    return false;
}

// Takes the newest command buffer of the oldest one's queue that is free to start.
static CommandBuffer *take_next(void) {
    CommandBuffer **choice = &oldest;
    for (CommandBuffer **link = &oldest; *link; link = &(*link)->later)
        if ((*link)->queue == oldest->queue && !must_follow(*link))
            choice = link;
    CommandBuffer *work = *choice;
    *choice = work->later;
    return work;
}

// Returns when a command buffer is due, and says whether that is because patience ran out.
static bool await_work(bool overdue) {
    while (!oldest || standin.stalled || !(demand || overdue)) {
        const struct timespec deadline = {time(NULL) + PATIENCE, 0};
        const bool had_work = oldest != nil;
        overdue = __real_pthread_cond_timedwait(&wanted, &lock, &deadline) == ETIMEDOUT && had_work;
    }
    return overdue;
}

static void *run_gpu(void *unused) {
    pthread_mutex_lock(&lock);
    for (bool overdue = false;;) {
        overdue = await_work(overdue);
        CommandBuffer *work = take_next();
        busy = true;
        pthread_mutex_unlock(&lock);
        [work execute];
        objc_release(work);
        pthread_mutex_lock(&lock);
        busy = demand = false;
        steps++;
        pthread_cond_broadcast(&stepped);
    }
    return unused;
}

// Signals are left to the host's threads.
static void start_gpu(void) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    pthread_create(&thread, NULL, run_gpu, NULL);
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void gpu_commit(CommandBuffer *work) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_gpu);
    pthread_mutex_lock(&lock);
    CommandBuffer **link = &oldest;
    while (*link)
        link = &(*link)->later;
    *link = objc_retain(work);
    standin.unfinished++;
    pthread_mutex_unlock(&lock);
}

void gpu_wake(void) {
    pthread_mutex_lock(&lock);
    pthread_cond_signal(&wanted);
    pthread_mutex_unlock(&lock);
}

// With the lock held, asks for one more command buffer to finish, and waits until it has.
static int step(const struct timespec *deadline) {
    const uint64_t before = steps;
    demand = true;
    pthread_cond_signal(&wanted);
    int error = 0;
    while (steps == before && !error)
        error = deadline ? __real_pthread_cond_timedwait(&stepped, &lock, deadline)
                         : pthread_cond_wait(&stepped, &lock);
    return error;
}

void gpu_wait(CommandBuffer *work) {
    pthread_mutex_lock(&lock);
    while (work->state == MTLCommandBufferStatusCommitted)
        step(NULL);
    pthread_mutex_unlock(&lock);
}

void standin_settle(void) {
    pthread_mutex_lock(&lock);
    while (busy)
        pthread_cond_wait(&stepped, &lock);
    pthread_mutex_unlock(&lock);
}

// The bridge sleeps on a condition that its completion handlers signal. This is how the stand-in
// learns of it. It returns after each step, as a spurious wake-up, unless the bridge's own
// condition is the only thing left to wait for.
int __wrap_pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                                  const struct timespec *deadline) {
    pthread_mutex_lock(&lock);
    if (!oldest && !busy) {
        pthread_mutex_unlock(&lock);
        return __real_pthread_cond_timedwait(condition, mutex, deadline);
    }
    pthread_mutex_unlock(mutex);
    const int error = step(deadline);
    pthread_mutex_unlock(&lock);
    pthread_mutex_lock(mutex);
    return error;
}

/* A submission is one command buffer with one compute pass; a long graph takes several of them. */
#include "internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    FIRST_PART = 64, /* dispatches */
    LATER_PART = 256,
    /* Asking a full queue for a command buffer blocks, so a submission's parts are limited. */
    QUEUE_DEPTH = 1024,
    MAX_PARTS = QUEUE_DEPTH / (MRT_MAX_IN_FLIGHT + 1),
    TICKETS = 2 * MRT_MAX_IN_FLIGHT,
};

typedef struct {
    /* Used only by the thread that is queueing work. */
    id<MTLCommandQueue> queue;
    id<MTLCommandBuffer> commands;
    metal_pass pass;
    /* Metal overlaps command buffers unless they share a tracked MTLBuffer, and two MTLBuffers can
     * lie over the same pages. So each pass waits for this fence, and then updates it. */
    id<MTLFence> fence;
    bool fence_updated;

    /* Shared with Metal's completion handlers, and guarded by the lock. */
    pthread_mutex_t lock;
    pthread_cond_t progress;
    uint64_t closed;           /* the newest ticket whose last part is committed */
    uint64_t completed;        /* every submission up to this one has finished */
    unsigned running[TICKETS]; /* unfinished parts, by ticket: an empty one can overtake */
    uint64_t failed;           /* the ticket of the first failure, or 0 */
    char failure[1024];
} metal_encoder;

static mrt_status exhausted(const char *what) {
    return mrt_backend_fail(MRT_ERROR_ALLOCATION, "Metal could not create a %s", what);
}

/* Goes by the names of kIOGPUCommandBufferCallbackError's codes (ml-explore/mlx#3267). */
static const char *advice(const char *reason) {
    if (strstr(reason, "Interactivity") || strstr(reason, "Timeout"))
        return "; macOS stops GPU work that holds up the display. Let the display sleep, or start "
               "the process with AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1, which metalrt sets too late if "
               "another library has used Metal first";
    return strstr(reason, "OutOfMemory") ? RAISE_WORKING_SET : "";
}

static mrt_status failed(const char *reason) {
    return mrt_backend_fail(MRT_ERROR_EXECUTION, "a Metal command buffer failed: %s%s", reason,
                            advice(reason));
}

static id<MTLCommandQueue> new_queue(metal_device *device) {
    id<MTLCommandQueue> queue = [device->gpu newCommandQueueWithMaxCommandBufferCount:QUEUE_DEPTH];
    metal_residency_attach(device, queue);
    return queue;
}

mrt_status metal_encoder_create(mrt_encoder *encoder) {
    @autoreleasepool {
        metal_device *device = metal_device_of(encoder->device);
        id<MTLCommandQueue> queue = new_queue(device);
        id<MTLFence> fence = [device->gpu newFence];
        metal_encoder *state = queue && fence ? calloc(1, sizeof *state) : NULL;
        if (!state)
            return exhausted("command queue");
        state->queue = queue;
        state->fence = fence;
        pthread_mutex_init(&state->lock, NULL);
        pthread_cond_init(&state->progress, NULL);
        encoder->native = (__bridge void *)queue;
        encoder->state = state;
        return MRT_OK;
    }
}

void metal_encoder_release(mrt_encoder *encoder) {
    metal_encoder *state = encoder->state;
    @autoreleasepool {
        [state->pass.native endEncoding]; /* Metal aborts if a pass is released while open */
        state->pass.native = nil;
        state->commands = nil;
        state->fence = nil;
        state->queue = nil;
    }
    pthread_cond_destroy(&state->progress);
    pthread_mutex_destroy(&state->lock);
    free(state);
}

static id<MTLComputeCommandEncoder> new_pass(id<MTLCommandBuffer> commands) {
    return [commands computeCommandEncoderWithDispatchType:MTLDispatchTypeConcurrent];
}

/* Runs on one of Metal's threads. Once it unlocks, the encoder may be freed. */
static void record_end(metal_encoder *state, uint64_t ticket, id<MTLCommandBuffer> commands) {
    @autoreleasepool {
        const bool succeeded = commands.status == MTLCommandBufferStatusCompleted;
        pthread_mutex_lock(&state->lock);
        if (!succeeded && (!state->failed || ticket < state->failed)) {
            state->failed = ticket;
            snprintf(state->failure, sizeof state->failure, "%s", metal_describe(commands.error));
        }
        state->running[ticket % TICKETS]--;
        while (state->completed < state->closed &&
               !state->running[(state->completed + 1) % TICKETS])
            state->completed++;
        pthread_cond_broadcast(&state->progress);
        pthread_mutex_unlock(&state->lock);
    }
}

/* Commits the open command buffer, as a part of the next submission, or as its last. */
static void commit(metal_encoder *state, bool last) {
    if (state->pass.native) {
        [state->pass.native updateFence:state->fence];
        [state->pass.native endEncoding];
        state->pass.native = nil;
        state->fence_updated = true;
    }
    pthread_mutex_lock(&state->lock);
    const uint64_t ticket = state->closed + 1;
    state->running[ticket % TICKETS]++;
    state->closed += last;
    pthread_mutex_unlock(&state->lock);
    [state->commands addCompletedHandler:^(id<MTLCommandBuffer> commands) {
      record_end(state, ticket, commands);
    }];
    [state->commands commit];
    state->commands = nil;
}

/* Opens a pass in a new command buffer, and commits the open one, if there is one. If Metal gives
 * none, nothing changes. */
static bool start_part(metal_encoder *state) {
    id<MTLCommandBuffer> commands = [state->queue commandBuffer];
    id<MTLComputeCommandEncoder> pass = new_pass(commands);
    if (!pass)
        return false;
    if (state->commands)
        commit(state, false);
    state->commands = commands;
    metal_pass_open(&state->pass, pass);
    if (state->fence_updated)
        [pass waitForFence:state->fence];
    return true;
}

mrt_status metal_dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches, size_t count) {
    @autoreleasepool {
        metal_encoder *state = encoder->state;
        if (!state->commands && !start_part(state))
            return exhausted("command buffer");
        for (size_t i = 0; i < count; i++)
            metal_pass_encode(&state->pass, &dispatches[i]);
        return MRT_OK;
    }
}

/* A short first part gets the GPU going, and it runs each while the host encodes the next. */
mrt_status metal_graph_launch(mrt_encoder *encoder, const mrt_graph *graph) {
    @autoreleasepool {
        metal_encoder *state = encoder->state;
        if (!state->commands && !start_part(state))
            return exhausted("command buffer");
        size_t start = 0, parts = 1;
        for (size_t i = 0; i < graph->count; i++) {
            const size_t length = i - start;
            const bool due = length >= (start ? LATER_PART : FIRST_PART) ||
                             (length && graph->dispatches[i].barrier == 2);
            /* Parts grow as needed, so that those still allowed can hold the rest. */
            const bool affordable = !start || length * (MAX_PARTS - parts) >= graph->count - i;
            if (due && affordable && start_part(state)) {
                start = i;
                parts++;
            }
            metal_pass_encode(&state->pass, &graph->dispatches[i]);
        }
        return MRT_OK;
    }
}

mrt_status metal_submit(mrt_encoder *encoder, uint64_t ticket) {
    (void)ticket;
    @autoreleasepool {
        metal_encoder *state = encoder->state;
        if (!state->commands && !(state->commands = [state->queue commandBuffer]))
            return exhausted("command buffer");
        commit(state, true);
        return MRT_OK;
    }
}

uint64_t metal_completed(mrt_encoder *encoder) {
    metal_encoder *state = encoder->state;
    pthread_mutex_lock(&state->lock);
    const uint64_t completed = state->completed;
    pthread_mutex_unlock(&state->lock);
    return completed;
}

static struct timespec from_now(uint32_t milliseconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time); /* the only clock of a macOS condition variable */
    const long nanoseconds = time.tv_nsec + (long)(milliseconds % 1000) * 1000000;
    time.tv_sec += milliseconds / 1000 + nanoseconds / 1000000000;
    time.tv_nsec = nanoseconds % 1000000000;
    return time;
}

/* waitUntilCompleted has no time limit, so Ctrl-C could not end it. */
bool metal_wait(mrt_encoder *encoder, uint64_t ticket, uint32_t timeout_ms) {
    metal_encoder *state = encoder->state;
    const struct timespec deadline = from_now(timeout_ms);
    pthread_mutex_lock(&state->lock);
    int error = 0;
    while (state->completed < ticket && error != ETIMEDOUT)
        error = pthread_cond_timedwait(&state->progress, &state->lock, &deadline);
    const bool finished = state->completed >= ticket;
    pthread_mutex_unlock(&state->lock);
    return finished;
}

mrt_status metal_take_failure(mrt_encoder *encoder) {
    metal_encoder *state = encoder->state;
    pthread_mutex_lock(&state->lock);
    const mrt_status status = state->failed ? failed(state->failure) : MRT_OK;
    state->failed = 0;
    pthread_mutex_unlock(&state->lock);
    return status;
}

mrt_status metal_graph_time(const mrt_graph *graph, double *seconds) {
    @autoreleasepool {
        id<MTLCommandQueue> queue = new_queue(metal_device_of(graph->device));
        id<MTLCommandBuffer> commands = [queue commandBuffer];
        metal_pass pass = {.native = new_pass(commands)};
        if (!pass.native)
            return exhausted("command buffer");
        for (size_t i = 0; i < graph->count; i++)
            metal_pass_encode(&pass, &graph->dispatches[i]);
        [pass.native endEncoding];
        [commands commit];
        [commands waitUntilCompleted];
        if (commands.status != MTLCommandBufferStatusCompleted)
            return failed(metal_describe(commands.error));
        *seconds = commands.GPUEndTime - commands.GPUStartTime;
        return MRT_OK;
    }
}

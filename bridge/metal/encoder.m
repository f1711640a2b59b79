/* A batch is one command buffer with one concurrent compute pass, open until it is submitted. */
#include "internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

typedef struct {
    /* Used only by the thread that is queueing work. */
    id<MTLCommandQueue> queue;
    id<MTLCommandBuffer> batch;
    id<MTLComputeCommandEncoder> pass;
    /* Metal overlaps command buffers unless they share a tracked MTLBuffer, and two MTLBuffers can
     * lie over the same pages. So each pass waits for this fence, and then updates it. */
    id<MTLFence> fence;
    bool fence_updated;

    /* Shared with Metal's completion handlers, and guarded by the lock. */
    pthread_mutex_t lock;
    pthread_cond_t progress;
    uint64_t completed;               /* every batch up to this one has finished */
    bool finished[MRT_MAX_IN_FLIGHT]; /* later ones, by ticket: an empty batch can overtake */
    uint64_t failed;                  /* the ticket of the first failure, or 0 */
    char failure[1024];
} metal_encoder;

static mrt_status exhausted(const char *what) {
    return mrt_backend_fail(MRT_ERROR_ALLOCATION, "Metal could not create a %s", what);
}

static mrt_status failed(const char *reason) {
    return mrt_backend_fail(MRT_ERROR_EXECUTION, "a Metal command buffer failed: %s", reason);
}

static id<MTLCommandQueue> new_queue(metal_device *device) {
    id<MTLCommandQueue> queue = [device->gpu newCommandQueue];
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
        [state->pass endEncoding]; /* Metal aborts if a pass is released while open */
        state->pass = nil;
        state->batch = nil;
        state->fence = nil;
        state->queue = nil;
    }
    pthread_cond_destroy(&state->progress);
    pthread_mutex_destroy(&state->lock);
    free(state);
}

static void bind_arguments(id<MTLComputeCommandEncoder> pass, const mrt_dispatch *dispatch) {
    for (uint32_t slot = 0; slot < dispatch->argument_count; slot++) {
        const mrt_argument *argument = &dispatch->arguments[slot];
        if (argument->bytes)
            [pass setBytes:argument->bytes length:argument->size atIndex:slot];
        else if (argument->buffer)
            [pass setBuffer:(__bridge id<MTLBuffer>)argument->buffer->native
                     offset:argument->offset
                    atIndex:slot];
        else
            [pass setBuffer:metal_device_of(dispatch->pipeline->device)->placeholder
                     offset:0
                    atIndex:slot];
    }
}

static MTLSize size_of(const uint32_t extent[3]) {
    return MTLSizeMake(extent[0], extent[1], extent[2]);
}

static void encode(id<MTLComputeCommandEncoder> pass, bool pass_is_new,
                   const mrt_dispatch *dispatches, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const mrt_dispatch *dispatch = &dispatches[i];
        if (dispatch->barrier && (i > 0 || !pass_is_new))
            [pass memoryBarrierWithScope:MTLBarrierScopeBuffers];
        if (i == 0 || dispatch->pipeline != dispatches[i - 1].pipeline) {
            const metal_pipeline *pipeline = dispatch->pipeline->state;
            [pass setComputePipelineState:pipeline->native];
        }
        bind_arguments(pass, dispatch);
        [pass dispatchThreadgroups:size_of(dispatch->groups)
             threadsPerThreadgroup:size_of(dispatch->threads)];
    }
}

static bool open_batch(metal_encoder *state) {
    if (!state->batch)
        state->batch = [state->queue commandBuffer];
    return state->batch != nil;
}

mrt_status metal_dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches, size_t count) {
    @autoreleasepool {
        metal_encoder *state = encoder->state;
        const bool pass_is_new = state->pass == nil;
        if (pass_is_new) {
            if (!open_batch(state))
                return exhausted("command buffer");
            state->pass =
                [state->batch computeCommandEncoderWithDispatchType:MTLDispatchTypeConcurrent];
            if (!state->pass)
                return exhausted("command encoder");
            if (state->fence_updated)
                [state->pass waitForFence:state->fence];
        }
        encode(state->pass, pass_is_new, dispatches, count);
        return MRT_OK;
    }
}

/* Runs on one of Metal's threads. Once it unlocks, the encoder may be freed. */
static void record_end(metal_encoder *state, uint64_t ticket, id<MTLCommandBuffer> batch) {
    @autoreleasepool {
        const bool succeeded = batch.status == MTLCommandBufferStatusCompleted;
        pthread_mutex_lock(&state->lock);
        if (!succeeded && (!state->failed || ticket < state->failed)) {
            state->failed = ticket;
            snprintf(state->failure, sizeof state->failure, "%s", metal_describe(batch.error));
        }
        state->finished[ticket % MRT_MAX_IN_FLIGHT] = true;
        while (state->finished[(state->completed + 1) % MRT_MAX_IN_FLIGHT])
            state->finished[++state->completed % MRT_MAX_IN_FLIGHT] = false;
        pthread_cond_broadcast(&state->progress);
        pthread_mutex_unlock(&state->lock);
    }
}

mrt_status metal_submit(mrt_encoder *encoder, uint64_t ticket) {
    @autoreleasepool {
        metal_encoder *state = encoder->state;
        if (!open_batch(state))
            return exhausted("command buffer");
        if (state->pass) {
            [state->pass updateFence:state->fence];
            [state->pass endEncoding];
            state->pass = nil;
            state->fence_updated = true;
        }
        [state->batch addCompletedHandler:^(id<MTLCommandBuffer> batch) {
          record_end(state, ticket, batch);
        }];
        [state->batch commit];
        state->batch = nil;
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
        id<MTLCommandBuffer> batch = [queue commandBuffer];
        id<MTLComputeCommandEncoder> pass =
            [batch computeCommandEncoderWithDispatchType:MTLDispatchTypeConcurrent];
        if (!pass)
            return exhausted("command buffer");
        encode(pass, true, graph->dispatches, graph->count);
        [pass endEncoding];
        [batch commit];
        [batch waitUntilCompleted];
        if (batch.status != MTLCommandBufferStatusCompleted)
            return failed(metal_describe(batch.error));
        *seconds = batch.GPUEndTime - batch.GPUStartTime;
        return MRT_OK;
    }
}

// Queues and command buffers.
#include "standin.h"

#include <Block.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

@implementation Fence
@end

// A pass that only fills buffers, whose bytes nothing reads.
@interface BlitEncoder : NSObject <MTLBlitCommandEncoder>
@end

@implementation BlitEncoder

- (void)fillBuffer:(id<MTLBuffer>)buffer range:(NSRange)range value:(uint8_t)value {
    (void)value;
    ((CommandBuffer *)held)->fills =
        RULE(range.length && range.location + range.length <= buffer.length &&
                 (range.location | range.length) % 4 == 0,
             "a fill must be whole words inside its buffer");
}

- (void)endEncoding {
    ((CommandBuffer *)held)->encoding = false;
}

@end

@implementation Queue

- (id<MTLCommandBuffer>)commandBuffer {
    if (standin.refuse_command_buffers)
        return nil;
    RULE(unfinished++ < depth, "a queue blocks at %d command buffers", depth);
    CommandBuffer *work = [CommandBuffer alloc];
    work->queue = objc_retain(self);
    return objc_autorelease(work);
}

- (void)addResidencySet:(id<MTLResidencySet>)set {
    if (REQUIRE_SELECTOR() && RULE(set, "the residency set is nil"))
        objc_storeStrong(&residency, set);
}

- (void)dealloc {
    objc_release(residency);
}

@end

// Reverses each run of commands that no barrier divides, so that every pair in it swaps places.
static Command *reordered(Command *command) {
    Command *first = NULL, **stage = &first, **next_stage = &first;
    while (command) {
        Command *following = command->next;
        if (command->after_barrier || !first) {
            stage = next_stage;
            next_stage = &command->next;
        }
        command->next = *stage;
        *stage = command;
        command = following;
    }
    return first;
}

@implementation CommandBuffer

- (BOOL)isOpen {
    return RULE(state == MTLCommandBufferStatusNotEnqueued, "the command buffer was committed");
}

- (MTLCommandBufferStatus)status {
    return state;
}

- (NSError *)error {
    return failure;
}

- (double)GPUStartTime {
    return started;
}

- (double)GPUEndTime {
    return ended;
}

- (id<MTLComputeCommandEncoder>)computeCommandEncoderWithDispatchType:(MTLDispatchType)type {
    if (![self isOpen] || !RULE(!has_encoder, "a command buffer needs only one encoder"))
        return nil;
    has_encoder = encoding = true;
    return objc_autorelease(new_encoder(self, type));
}

- (id<MTLBlitCommandEncoder>)blitCommandEncoder {
    if (![self isOpen] || !RULE(!has_encoder, "a command buffer needs only one encoder"))
        return nil;
    has_encoder = encoding = true;
    BlitEncoder *encoder = [BlitEncoder alloc];
    encoder->held = self;
    return objc_autorelease(encoder);
}

- (void)addCompletedHandler:(MTLCommandBufferHandler)block {
    if ([self isOpen] && RULE(!handler, "a second handler is not modelled"))
        handler = Block_copy(block);
}

- (void)commit {
    if (![self isOpen])
        return;
    RULE(!encoding, "a command buffer was committed with its encoder open");
    RULE(!awaited || awaited->updates, "a pass waits for a fence that nothing has updated");
    if (fills) { // nothing depends on it, so it ends at once
        state = MTLCommandBufferStatusCompleted;
        queue->unfinished--;
        standin.fills++;
        return;
    }
    if (updated)
        updated->updates++;
    doomed = standin.fail_command_buffers;
    state = MTLCommandBufferStatusCommitted;
    standin.command_buffers++;
    gpu_commit(self);
}

- (void)waitUntilCompleted {
    if (RULE(state != MTLCommandBufferStatusNotEnqueued, "a wait for uncommitted work never ends"))
        gpu_wait(self);
}

- (NSError *)runCommands {
    if (doomed == 2)
        return error_with("Impacting Interactivity "
                          "(0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)");
    if (doomed == 3)
        return error_with("Insufficient Memory "
                          "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)");
    if (doomed)
        return error_with("Caused GPU Hang Error (00000003:kIOGPUCommandBufferCallbackErrorHang)");
    commands = reordered(commands);
    for (const Command *command = commands; command; command = command->next) {
        const Pipeline *pipeline = command->pipeline;
        char fault[2048];
        if (!pipeline->library->run(pipeline->kernel, &command->dispatch, fault, sizeof fault))
            return error_with(fault);
    }
    return nil;
}

- (void)execute {
    void *pool = objc_autoreleasePoolPush();
    started = now();
    failure = objc_retain([self runCommands]);
    ended = now();
    objc_autoreleasePoolPop(pool);
    queue->unfinished--;
    standin.unfinished--;
    state = failure ? MTLCommandBufferStatusError : MTLCommandBufferStatusCompleted;
    if (handler)
        handler(self);
}

- (void)dealloc {
    while (commands) {
        Command *command = commands;
        commands = command->next;
        objc_release(command->pipeline);
        for (int slot = 0; slot < SIMULATOR_SLOTS; slot++)
            objc_release(command->buffers[slot]);
        free(command);
    }
    if (state == MTLCommandBufferStatusNotEnqueued)
        queue->unfinished--;
    if (handler)
        Block_release(handler);
    objc_release(failure);
    objc_release(awaited);
    objc_release(updated);
    objc_release(queue);
}

@end

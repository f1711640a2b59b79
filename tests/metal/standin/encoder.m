// The compute command encoder, which checks each dispatch as Metal's validation layer would.
#include "standin.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_BYTES = 4096 };

@interface Encoder : NSObject <MTLComputeCommandEncoder> {
  @public
    CommandBuffer *work; // nil once encoding has ended
    Command **end;
    bool serial, barrier;
    Pipeline *pipeline;
    Buffer *buffers[SIMULATOR_SLOTS];
    NSUInteger offsets[SIMULATOR_SLOTS];
}
@end

@implementation Encoder

- (BOOL)isOpen {
    return RULE(work, "an encoder was used after endEncoding");
}

- (void)setComputePipelineState:(id<MTLComputePipelineState>)state {
    if ([self isOpen] && RULE(state, "the pipeline is nil"))
        objc_storeStrong(&pipeline, state);
}

- (void)setBuffer:(id<MTLBuffer>)buffer offset:(NSUInteger)offset atIndex:(NSUInteger)index {
    if (![self isOpen] || !RULE(index < SIMULATOR_SLOTS, "there is no buffer slot %lu", index) ||
        !RULE(!buffer || offset < buffer.length, "offset %lu is past the buffer's end", offset))
        return;
    objc_storeStrong(&buffers[index], buffer);
    offsets[index] = offset;
    standin.bindings++;
}

- (void)setBufferOffset:(NSUInteger)offset atIndex:(NSUInteger)index {
    if (RULE(index < SIMULATOR_SLOTS && buffers[index] && buffers[index]->owner,
             "slot %lu has no buffer whose offset could be set", index))
        [self setBuffer:buffers[index] offset:offset atIndex:index];
}

- (void)setBytes:(const void *)bytes length:(NSUInteger)length atIndex:(NSUInteger)index {
    if (!RULE(bytes && length > 0 && length <= MAX_BYTES, "setBytes with %lu bytes", length))
        return;
    Buffer *copy = [Buffer alloc];
    copy->memory = memcpy(malloc(length), bytes, length);
    copy->size = length;
    [self setBuffer:copy offset:0 atIndex:index];
    objc_release(copy);
}

- (BOOL)canBind:(const SimulatorArgument *)argument {
    const char *kernel = pipeline->kernel->name, *name = argument->name;
    const Buffer *buffer = buffers[argument->slot];
    const NSUInteger offset = offsets[argument->slot];
    return RULE(buffer, "%s: nothing is bound to %s", kernel, name) &&
           RULE(offset % argument->alignment == 0, "%s: %s is at offset %lu, not a multiple of %u",
                kernel, name, offset, argument->alignment) &&
           RULE(buffer->size - offset >= argument->size, "%s: %s has %lu bytes, but needs %u",
                kernel, name, buffer->size - offset, argument->size) &&
           RULE(buffer->owner || !argument->written, "%s: %s is written, but set by setBytes",
                kernel, name);
}

- (BOOL)canDispatch:(MTLSize)groups threads:(MTLSize)threads {
    if (![self isOpen] || !RULE(pipeline, "a dispatch has no pipeline"))
        return NO;
    const SimulatorKernel *kernel = pipeline->kernel;
    const NSUInteger count = threads.width * threads.height * threads.depth;
    for (uint32_t i = 0; i < kernel->argument_count; i++)
        if (![self canBind:&kernel->arguments[i]])
            return NO;
    return RULE(groups.width && groups.height && groups.depth, "%s: an empty grid", kernel->name) &&
           RULE(count > 0 && count <= pipeline->max_threads,
                "%s: %lu threads, where the pipeline allows %lu; Metal drops this silently",
                kernel->name, count, pipeline->max_threads);
}

- (void)dispatchThreadgroups:(MTLSize)groups threadsPerThreadgroup:(MTLSize)threads {
    if (![self canDispatch:groups threads:threads])
        return;
    Command *command = malloc(sizeof *command);
    *command = (Command){
        .after_barrier = barrier || serial,
        .pipeline = objc_retain(pipeline),
        .dispatch = {.groups = {groups.width, groups.height, groups.depth},
                     .threads = {threads.width, threads.height, threads.depth},
                     .reversed = standin.dispatches++ % 2},
    };
    for (uint32_t i = 0; i < pipeline->kernel->argument_count; i++) {
        const uint32_t slot = pipeline->kernel->arguments[i].slot;
        Buffer *buffer = buffers[slot];
        objc_storeStrong(&command->buffers[slot], buffer);
        command->dispatch.bindings[slot] = (SimulatorBinding){
            buffer->memory + offsets[slot], buffer->memory, buffer->memory + buffer->size};
    }
    *end = command;
    end = &command->next;
    barrier = false;
}

- (void)memoryBarrierWithScope:(MTLBarrierScope)scope {
    if ([self isOpen] && RULE(scope == MTLBarrierScopeBuffers, "unknown barrier scope %lu", scope))
        barrier = true;
    standin.barriers++;
}

- (void)waitForFence:(id<MTLFence>)fence {
    if ([self isOpen] && RULE(!work->commands, "a fence was awaited after the first dispatch") &&
        RULE(work->updated != fence, "a pass waits for its own update of a fence"))
        objc_storeStrong(&work->awaited, fence);
}

- (void)updateFence:(id<MTLFence>)fence {
    if ([self isOpen])
        objc_storeStrong(&work->updated, fence);
}

- (void)endEncoding {
    if (![self isOpen])
        return;
    work->encoding = false;
    objc_storeStrong(&work, nil);
}

- (void)dealloc {
    RULE(!work, "an encoder was released without endEncoding");
    objc_release(work);
    objc_release(pipeline);
    for (int slot = 0; slot < SIMULATOR_SLOTS; slot++)
        objc_release(buffers[slot]);
}

@end

id<MTLComputeCommandEncoder> new_encoder(CommandBuffer *work, MTLDispatchType type) {
    RULE(type <= MTLDispatchTypeConcurrent, "unknown dispatch type %lu", type);
    Encoder *encoder = [Encoder alloc];
    encoder->work = objc_retain(work);
    encoder->end = &work->commands;
    encoder->serial = type == MTLDispatchTypeSerial;
    standin.encoders++;
    return encoder;
}

/* Puts dispatches into a concurrent compute pass, and sets only what differs from the last. */
#include "internal.h"

void metal_pass_open(metal_pass *pass, id<MTLComputeCommandEncoder> native) {
    pass->native = native;
    pass->pipeline = NULL;
    for (int slot = 0; slot < MRT_MAX_ARGUMENTS; slot++)
        pass->buffers[slot] = NULL;
}

static void set_argument(metal_pass *pass, uint32_t slot, const mrt_argument *argument,
                         void *placeholder) {
    void *buffer = argument->buffer ? argument->buffer->native : placeholder;
    if (argument->bytes)
        [pass->native setBytes:argument->bytes length:argument->size atIndex:slot];
    else if (pass->buffers[slot] != buffer)
        [pass->native setBuffer:(__bridge id<MTLBuffer>)buffer
                         offset:argument->offset
                        atIndex:slot];
    else if (pass->offsets[slot] != argument->offset)
        [pass->native setBufferOffset:argument->offset atIndex:slot];
    pass->buffers[slot] = argument->bytes ? NULL : buffer;
    pass->offsets[slot] = argument->offset;
}

static MTLSize size_of(const uint32_t extent[3]) {
    return MTLSizeMake(extent[0], extent[1], extent[2]);
}

void metal_pass_encode(metal_pass *pass, const mrt_dispatch *dispatch) {
    if (dispatch->barrier && pass->pipeline)
        [pass->native memoryBarrierWithScope:MTLBarrierScopeBuffers];
    if (dispatch->pipeline != pass->pipeline) {
        const metal_pipeline *pipeline = dispatch->pipeline->state;
        [pass->native setComputePipelineState:pipeline->native];
        pass->pipeline = dispatch->pipeline;
    }
    void *placeholder = (__bridge void *)metal_device_of(dispatch->pipeline->device)->placeholder;
    for (uint32_t slot = 0; slot < dispatch->argument_count; slot++)
        set_argument(pass, slot, &dispatch->arguments[slot], placeholder);
    [pass->native dispatchThreadgroups:size_of(dispatch->groups)
                 threadsPerThreadgroup:size_of(dispatch->threads)];
}

/* Buffers: allocated, laid over host pages, or borrowed from another Metal library. */
#include "internal.h"

#include <unistd.h>

/* No host pointer has this bit, so it keeps private buffers' addresses apart from shared ones. */
#define GPU_ADDRESS_BIT (UINT64_C(1) << 63)

static mrt_status hold(mrt_buffer *buffer, id<MTLBuffer> native) {
    const bool shared = native.storageMode == MTLStorageModeShared;
    buffer->contents = shared ? [native contents] : NULL;
    if (shared && !buffer->contents)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION, "Metal could not map %zu bytes",
                                buffer->size);
    buffer->address = shared ? (uintptr_t)buffer->contents : native.gpuAddress | GPU_ADDRESS_BIT;
    buffer->native = (__bridge_retained void *)native;
    return MRT_OK;
}

/* Metal's own hazard tracking stays on, though the encoder does not need it: a library that gets
 * the buffer through DLPack may. */
mrt_status metal_buffer_create(mrt_buffer *buffer, mrt_storage storage) {
    @autoreleasepool {
        metal_device *device = metal_device_of(buffer->device);
        const MTLResourceOptions options =
            storage == MRT_SHARED ? MTLResourceStorageModeShared : MTLResourceStorageModePrivate;
        id<MTLBuffer> native = [device->gpu newBufferWithLength:buffer->size options:options];
        if (!native)
            return mrt_backend_fail(MRT_ERROR_ALLOCATION, "%s could not allocate %zu bytes",
                                    buffer->device->info.name, buffer->size);
        const mrt_status status = hold(buffer, native);
        if (status == MRT_OK)
            metal_residency_add(device, native);
        return status;
    }
}

static mrt_status wrap_pages(mrt_buffer *buffer, void *memory) {
    const size_t page = (size_t)getpagesize(), past = (uintptr_t)memory % page;
    if (past || buffer->size % page)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "Metal shares only whole %zu-byte pages of host memory, but these "
                                "%zu bytes start %zu bytes into a page; copy them to the device, "
                                "or allocate there and fill the buffer's view",
                                page, buffer->size, past);
    if (buffer->size > buffer->device->info.max_buffer_bytes)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION, "%zu bytes is over %s's limit of %llu",
                                buffer->size, buffer->device->info.name,
                                (unsigned long long)buffer->device->info.max_buffer_bytes);
    id<MTLDevice> gpu = metal_device_of(buffer->device)->gpu;
    id<MTLBuffer> native = [gpu newBufferWithBytesNoCopy:memory
                                                  length:buffer->size
                                                 options:MTLResourceStorageModeShared
                                             deallocator:nil];
    if (!native)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION,
                                "Metal could not map %zu bytes of host memory; they must lie in "
                                "one region, as from a single mmap",
                                buffer->size);
    return hold(buffer, native);
}

static mrt_status wrap_foreign(mrt_buffer *buffer, id<MTLBuffer> native) {
    if (native.device.registryID != metal_device_of(buffer->device)->gpu.registryID)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "the MTLBuffer belongs to another GPU");
    if (native.length < buffer->size)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "the MTLBuffer has %zu bytes, but needs %zu",
                                (size_t)native.length, buffer->size);
    if (native.storageMode != MTLStorageModeShared && native.storageMode != MTLStorageModePrivate)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "the MTLBuffer's storage mode must be shared or private, since a "
                                "managed one has two copies to keep in step");
    return hold(buffer, native);
}

mrt_status metal_buffer_wrap(mrt_buffer *buffer, mrt_origin origin, void *memory) {
    @autoreleasepool {
        if (origin == MRT_HOST_POINTER)
            return wrap_pages(buffer, memory);
        return wrap_foreign(buffer, (__bridge id<MTLBuffer>)memory);
    }
}

void metal_buffer_release(mrt_buffer *buffer) {
    @autoreleasepool {
        id<MTLBuffer> native = (__bridge_transfer id<MTLBuffer>)buffer->native;
        if (!buffer->borrowed)
            metal_residency_remove(metal_device_of(buffer->device), native);
    }
}

/* Buffers: allocated, laid over host pages, or borrowed from another Metal library. */
#include "internal.h"

#include <stdlib.h>
#include <unistd.h>

/* No host pointer has this bit, so it keeps private buffers' positions apart from shared ones. */
#define PRIVATE_BIT (UINT64_C(1) << 63)

struct metal_private {
    LIST_ENTRY(metal_private) link;
    const mrt_buffer *buffer;
};

/* Positions come from a counter, since gpuAddress may repeat in a macOS 14 virtual machine. Handles
 * of one MTLBuffer get the same. */
static void place_private(mrt_buffer *buffer, uint64_t length) {
    metal_device *device = metal_device_of(buffer->device);
    struct metal_private *entry = buffer->state;
    pthread_mutex_lock(&device->lock);
    const struct metal_private *twin =
        buffer->borrowed ? LIST_FIRST(&device->private_buffers) : NULL;
    while (twin && twin->buffer->native != buffer->native)
        twin = LIST_NEXT(twin, link);
    buffer->address = twin ? twin->buffer->address : device->private_end | PRIVATE_BIT;
    device->private_end += (length + 255) / 256 * 256;
    entry->buffer = buffer;
    LIST_INSERT_HEAD(&device->private_buffers, entry, link);
    pthread_mutex_unlock(&device->lock);
}

static mrt_status hold(mrt_buffer *buffer, id<MTLBuffer> native) {
    const bool shared = native.storageMode == MTLStorageModeShared;
    buffer->contents = shared ? [native contents] : NULL;
    buffer->state = shared ? NULL : malloc(sizeof(struct metal_private));
    if (!buffer->contents && !buffer->state)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION, "Metal could not map %zu bytes",
                                buffer->size);
    buffer->native = (__bridge_retained void *)native;
    buffer->address = (uintptr_t)buffer->contents;
    if (!shared)
        place_private(buffer, native.length);
    return MRT_OK;
}

/* Returns the total before the change. */
static uint64_t count_bytes(metal_device *device, int64_t change) {
    return __atomic_fetch_add(&device->allocated_bytes, change, __ATOMIC_RELAXED);
}

static mrt_status allocate(mrt_buffer *buffer, mrt_storage storage, uint64_t in_use) {
    metal_device *device = metal_device_of(buffer->device);
    const mrt_device_info *info = &buffer->device->info;
    /* Metal would hand it out, and fail a later command buffer. */
    if (in_use + buffer->size > info->memory_bytes)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION,
                                "%s has no room for %zu bytes: %llu of its %llu are in use%s",
                                info->name, buffer->size, (unsigned long long)in_use,
                                (unsigned long long)info->memory_bytes, RAISE_WORKING_SET);
    /* Metal's own hazard tracking stays on, for a library that gets the buffer through DLPack. */
    const MTLResourceOptions options =
        storage == MRT_SHARED ? MTLResourceStorageModeShared : MTLResourceStorageModePrivate;
    id<MTLBuffer> native = [device->gpu newBufferWithLength:buffer->size options:options];
    if (!native)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION, "%s could not allocate %zu bytes", info->name,
                                buffer->size);
    const mrt_status status = hold(buffer, native);
    if (status == MRT_OK)
        metal_residency_set(device, native, true);
    return status;
}

mrt_status metal_buffer_create(mrt_buffer *buffer, mrt_storage storage) {
    @autoreleasepool {
        metal_device *device = metal_device_of(buffer->device);
        const mrt_status status = allocate(buffer, storage, count_bytes(device, buffer->size));
        if (status != MRT_OK)
            count_bytes(device, -(int64_t)buffer->size);
        return status;
    }
}

static mrt_status wrap_pages(mrt_buffer *buffer, void *memory) {
    const size_t page = (size_t)getpagesize(), past = (uintptr_t)memory % page;
    if (past || buffer->size % page)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "Metal shares only whole %zu-byte pages of host memory, but these "
                                "%zu bytes %s %zu bytes into a page; copy them to the device, "
                                "or allocate there and fill the buffer's view",
                                page, buffer->size, past ? "start" : "end",
                                past ? past : buffer->size % page);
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
    metal_device *device = metal_device_of(buffer->device);
    struct metal_private *entry = buffer->state;
    if (entry) {
        pthread_mutex_lock(&device->lock);
        LIST_REMOVE(entry, link);
        pthread_mutex_unlock(&device->lock);
        free(entry);
    }
    @autoreleasepool {
        id<MTLBuffer> native = (__bridge_transfer id<MTLBuffer>)buffer->native;
        if (!buffer->borrowed) {
            metal_residency_set(device, native, false);
            count_bytes(device, -(int64_t)buffer->size);
        }
    }
}

/* Errors, devices, buffers and pipelines: checks and bookkeeping, in front of the back ends. */
#include "handles.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[16384];
static unsigned forks;
static pthread_once_t fork_watch = PTHREAD_ONCE_INIT;

const char *mrt_last_error(void) {
    return last_error;
}

mrt_status mrt_backend_fail(mrt_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

static void count_fork(void) {
    forks++;
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, count_fork);
}

bool mrt_inherited(const mrt_device *device) {
    return device->forks != forks &&device->info.kind != MRT_CPU;
}

mrt_status mrt_usable(const mrt_device *device) {
    if (!mrt_inherited(device))
        return MRT_OK;
    return mrt_backend_fail(MRT_ERROR_NO_DEVICE,
                            "a GPU cannot be used after fork(); start the process with spawn");
}

static const mrt_backend *backend_of(mrt_kind kind) {
    switch (kind) {
    case MRT_CPU:
        return &mrt_cpu_backend;
    case MRT_METAL:
        return &mrt_metal_backend;
    case MRT_CUDA:
#ifndef __APPLE__ /* where even a weak symbol must exist at link time */
        return &mrt_cuda_backend;
#endif
    default:
        return NULL;
    }
}

mrt_status mrt_device_open(mrt_kind kind, uint32_t index, mrt_device **device) {
    static mrt_device first_gpu = {.info.kind = MRT_CPU}; /* stands for the drivers' own state */
    REQUIRE(device != NULL);
    const mrt_backend *backend = backend_of(kind);
    if (!backend)
        return mrt_backend_fail(MRT_ERROR_NO_DEVICE, "this platform's build has no such back end");
    pthread_once(&fork_watch, watch_forks);
    if (kind != MRT_CPU)
        TRY(mrt_usable(&first_gpu));
    mrt_device *made = malloc(sizeof *made);
    if (!made)
        return out_of_memory();
    *made = (mrt_device){.backend = backend, .info.kind = kind, .forks = forks};
    TRY(created(backend->device_open(made, index), made));
    if (kind != MRT_CPU) {
        first_gpu.forks = forks;
        first_gpu.info.kind = kind;
    }
    *device = made;
    return MRT_OK;
}

void mrt_device_release(mrt_device *device) {
    if (device && !mrt_inherited(device)) device
        ->backend->device_release(device);
    free(device);
}

const mrt_device_info *mrt_device_describe(const mrt_device *device) {
    return device ? &device->info : NULL;
}

uint64_t mrt_device_workspace(const mrt_device *device) {
    if (!device || !device->backend->device_workspace)
        return 0;
    return device->backend->device_workspace(device);
}

uint64_t mrt_device_available(const mrt_device *device) {
    return device && !mrt_inherited(device) ? device->backend->device_available(device) : 0;
}

mrt_status mrt_buffer_create(mrt_device *device, size_t size, mrt_storage storage,
                             mrt_buffer **buffer) {
    REQUIRE(device && buffer && size > 0 && (storage == MRT_SHARED || storage == MRT_PRIVATE));
    TRY(mrt_usable(device));
    if (size > device->info.max_buffer_bytes)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION, "%zu bytes is over %s's limit of %llu", size,
                                device->info.name,
                                (unsigned long long)device->info.max_buffer_bytes);
    mrt_buffer *made = malloc(sizeof *made);
    if (!made)
        return out_of_memory();
    *made = (mrt_buffer){.device = device, .size = size};
    TRY(created(device->backend->buffer_create(made, storage), made));
    *buffer = made;
    return MRT_OK;
}

mrt_status mrt_buffer_wrap(mrt_device *device, mrt_origin origin, void *memory, size_t size,
                           mrt_buffer **buffer) {
    REQUIRE(device && buffer && memory && size > 0);
    REQUIRE(origin == MRT_HOST_POINTER || origin == MRT_NATIVE_HANDLE);
    TRY(mrt_usable(device));
    mrt_buffer *made = malloc(sizeof *made);
    if (!made)
        return out_of_memory();
    *made = (mrt_buffer){.device = device, .size = size, .borrowed = true};
    TRY(created(device->backend->buffer_wrap(made, origin, memory), made));
    *buffer = made;
    return MRT_OK;
}

void mrt_buffer_release(mrt_buffer *buffer) {
    if (buffer && !mrt_inherited(buffer->device))
        buffer->device->backend->buffer_release(buffer);
    free(buffer);
}

void *mrt_buffer_contents(const mrt_buffer *buffer) {
    return buffer ? buffer->contents : NULL;
}

void *mrt_buffer_native(const mrt_buffer *buffer) {
    return buffer ? buffer->native : NULL;
}

uint64_t mrt_buffer_address(const mrt_buffer *buffer) {
    return buffer ? buffer->address : 0;
}

mrt_status mrt_pipeline_create(mrt_device *device, const void *code, size_t size, const char *name,
                               mrt_pipeline **pipeline) {
    REQUIRE(device && name && pipeline);
    REQUIRE((code && size > 0) || device->info.kind == MRT_CPU);
    TRY(mrt_usable(device));
    mrt_pipeline *made = malloc(sizeof *made + strlen(name) + 1);
    if (!made)
        return out_of_memory();
    *made = (mrt_pipeline){.device = device, .name = strcpy((char *)(made + 1), name)};
    TRY(created(device->backend->pipeline_create(made, code, size), made));
    *pipeline = made;
    return MRT_OK;
}

void mrt_pipeline_release(mrt_pipeline *pipeline) {
    if (pipeline && !mrt_inherited(pipeline->device) && pipeline->device->backend->pipeline_release)
        pipeline->device->backend->pipeline_release(pipeline);
    free(pipeline);
}

uint32_t mrt_pipeline_max_threads(const mrt_pipeline *pipeline) {
    return pipeline ? pipeline->max_threads : 0;
}

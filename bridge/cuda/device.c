/* The CUDA back end's table, its device, and the switch to that device's context. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>

/* Tensor cores take bfloat16 from this compute capability on. */
#define MATRIX_MAJOR 8

cuda_scope cuda_enter(const mrt_device *device, bool relaxed) {
    const cuda_device *state = device->state;
    cuda_scope scope = {.capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    CUcontext current = NULL;
    cu.CtxGetCurrent(&current);
    /* If this fails, so does the call that follows, which reports it. */
    scope.pushed = current != state->context && cu.CtxPushCurrent(state->context) == CUDA_SUCCESS;
    scope.relaxed =
        relaxed && cu.ThreadExchangeStreamCaptureMode(&scope.capture_mode) == CUDA_SUCCESS;
    return scope;
}

void cuda_leave(cuda_scope *scope) {
    CUcontext ours;
    if (scope->relaxed)
        cu.ThreadExchangeStreamCaptureMode(&scope->capture_mode);
    if (scope->pushed)
        cu.CtxPopCurrent(&ours);
}

static CUresult describe(CUdevice handle, mrt_device_info *info) {
    int major = 0, minor = 0, cores = 0;
    size_t memory = 0;
    CUresult result = cu.DeviceGetName(info->name, sizeof info->name - 1, handle);
    CUDA_STEP(result, DeviceTotalMem, &memory, handle);
    CUDA_STEP(result, DeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
              handle);
    CUDA_STEP(result, DeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
              handle);
    CUDA_STEP(result, DeviceGetAttribute, &cores, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle);
    snprintf(info->architecture, sizeof info->architecture, "sm_%d%d", major, minor);
    info->memory_bytes = info->max_buffer_bytes = memory;
    info->cores = (uint32_t)cores;
    info->has_matrix = major >= MATRIX_MAJOR;
    return result;
}

static mrt_status device_open(mrt_device *device, uint32_t index) {
    const mrt_status loaded = cuda_load();
    if (loaded != MRT_OK)
        return loaded;
    int count = 0;
    CUresult result = cu.DeviceGetCount(&count);
    if (result == CUDA_SUCCESS && index >= (uint32_t)count)
        return mrt_backend_fail(MRT_ERROR_NO_DEVICE, "there is no CUDA device %u: found %d", index,
                                count);
    cuda_device *state = malloc(sizeof *state);
    if (!state)
        result = CUDA_ERROR_OUT_OF_MEMORY;
    CUDA_STEP(result, DeviceGet, &state->handle, (int)index);
    if (result == CUDA_SUCCESS)
        result = describe(state->handle, &device->info);
    CUDA_STEP(result, DevicePrimaryCtxRetain, &state->context, state->handle);
    if (result != CUDA_SUCCESS) {
        free(state);
        return cuda_status(result, MRT_ERROR_NO_DEVICE, "opening the CUDA device");
    }
    state->ordinal = (int)index;
    device->state = state;
    return MRT_OK;
}

static void device_release(mrt_device *device) {
    cuda_device *state = device->state;
    cu.DevicePrimaryCtxRelease(state->handle);
    free(state);
}

static uint64_t device_available(const mrt_device *device) {
    OUTSIDE_CAPTURE(device);
    size_t available = 0, total;
    cu.MemGetInfo(&available, &total);
    return available;
}

const mrt_backend mrt_cuda_backend = {
    .device_open = device_open,
    .device_release = device_release,
    .device_available = device_available,
    .buffer_create = cuda_buffer_create,
    .buffer_wrap = cuda_buffer_wrap,
    .buffer_release = cuda_buffer_release,
    .pipeline_create = cuda_pipeline_create,
    .pipeline_release = cuda_pipeline_release,
    .dispatch_check = cuda_dispatch_check,
    .dispatch = cuda_dispatch,
    .encoder_create = cuda_encoder_create,
    .encoder_release = cuda_encoder_release,
    .submit = cuda_submit,
    .completed = cuda_completed,
    .wait = cuda_wait,
    .take_failure = cuda_take_failure,
    .graph_create = cuda_graph_create,
    .graph_release = cuda_graph_release,
    .graph_launch = cuda_graph_launch,
    .graph_time = cuda_graph_time,
    .stream_dispatch = cuda_stream_dispatch,
};

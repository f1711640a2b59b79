/* Finds a GPU and describes it. */
#include "internal.h"

#import <IOKit/IOKitLib.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NEWEST_FAMILY = 16 }; /* Metal answers NO for a family that it does not know yet */

/* The default device can be nil over SSH, and the list empty in a sandbox, so both are tried. */
static id<MTLDevice> find_gpu(uint32_t index) {
    id<MTLDevice> first = MTLCreateSystemDefaultDevice();
    if (first && index == 0)
        return first;
    NSArray<id<MTLDevice>> *all = MTLCopyAllDevices();
    uint32_t position = first ? 1 : 0;
    for (NSUInteger i = 0; i < all.count; i++) {
        id<MTLDevice> gpu = [all objectAtIndex:i];
        if (first && gpu.registryID == first.registryID)
            continue;
        if (position++ == index)
            return gpu;
    }
    return nil;
}

/* 7 for an M1; 0 for a GPU that is not Apple's. */
static int apple_family(id<MTLDevice> gpu) {
    int family = NEWEST_FAMILY;
    while (family > 0 && ![gpu supportsFamily:(MTLGPUFamily)(MTLGPUFamilyApple1 + family - 1)])
        family--;
    return family;
}

/* Metal does not report the GPU's cores, but Apple's driver lists them in the IORegistry. A virtual
 * machine has another driver, and gets 0. */
static uint32_t count_cores(void) {
    const io_service_t driver =
        IOServiceGetMatchingService(kIOMainPortDefault, IOServiceMatching("AGXAccelerator"));
    if (!driver)
        return 0;
    NSString *key = [[NSString alloc] initWithCString:"gpu-core-count"
                                             encoding:NSUTF8StringEncoding];
    NSNumber *cores = (__bridge_transfer NSNumber *)IORegistryEntryCreateCFProperty(
        driver, (__bridge CFStringRef)key, NULL, 0);
    IOObjectRelease(driver);
    return [cores respondsToSelector:@selector(unsignedIntValue)] ? [cores unsignedIntValue] : 0;
}

static void describe(id<MTLDevice> gpu, mrt_device_info *info) {
    const char *name = gpu.name.UTF8String;
    const int family = apple_family(gpu);
    snprintf(info->name, sizeof info->name, "%s", name ? name : "Metal GPU");
    if (family)
        snprintf(info->architecture, sizeof info->architecture, "apple%d", family);
    else
        snprintf(info->architecture, sizeof info->architecture, "unknown");
    info->memory_bytes = gpu.recommendedMaxWorkingSetSize;
    info->max_buffer_bytes = gpu.maxBufferLength;
    info->cores = count_cores();
    /* A virtual machine's GPU reports family 5, but passes simdgroup_matrix on to its host's. */
    info->has_matrix = family >= 7 || strstr(info->name, "Paravirtual");
}

static mrt_status open_device(mrt_device *device, uint32_t index) {
    @autoreleasepool {
        /* Apple's driver then lets work hold up the display for longer before it stops it
         * (ggml-org/llama.cpp#20141). It must be set before the first device is made. */
        setenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1", false);
        id<MTLDevice> gpu = find_gpu(index);
        if (!gpu)
            return mrt_backend_fail(MRT_ERROR_NO_DEVICE, "Metal has no GPU with index %u", index);
        id<MTLBuffer> placeholder = [gpu newBufferWithLength:MRT_MAX_BYTES
                                                     options:MTLResourceStorageModePrivate];
        metal_device *state = placeholder ? calloc(1, sizeof *state) : NULL;
        if (!state)
            return mrt_backend_fail(MRT_ERROR_ALLOCATION, "out of memory while opening the GPU");
        /* Else Metal runs two compilers at most. It has crashed Intel Macs (hashcat#4517). */
        if ([gpu supportsFamily:MTLGPUFamilyApple7])
            gpu.shouldMaximizeConcurrentCompilation = YES;
        state->gpu = gpu;
        state->placeholder = placeholder;
        pthread_mutex_init(&state->lock, NULL);
        metal_residency_open(state);
        describe(gpu, &device->info);
        device->state = state;
        return MRT_OK;
    }
}

static void release_device(mrt_device *device) {
    metal_device *state = metal_device_of(device);
    @autoreleasepool {
        metal_residency_close(state);
        state->placeholder = nil;
        state->gpu = nil;
    }
    pthread_mutex_destroy(&state->lock);
    free(state);
}

static uint64_t available_bytes(const mrt_device *device) {
    const uint64_t used =
        __atomic_load_n(&metal_device_of(device)->allocated_bytes, __ATOMIC_RELAXED);
    return used < device->info.memory_bytes ? device->info.memory_bytes - used : 0;
}

/* A graph is replayed by encoding its list again: indirect command buffers take no by-value
 * arguments, and have crashed M1 and M2 GPUs. */
const mrt_backend mrt_metal_backend = {
    .device_open = open_device,
    .device_release = release_device,
    .device_available = available_bytes,
    .buffer_create = metal_buffer_create,
    .buffer_wrap = metal_buffer_wrap,
    .buffer_release = metal_buffer_release,
    .pipeline_create = metal_pipeline_create,
    .pipeline_release = metal_pipeline_release,
    .dispatch_check = metal_dispatch_check,
    .dispatch = metal_dispatch,
    .encoder_create = metal_encoder_create,
    .encoder_release = metal_encoder_release,
    .submit = metal_submit,
    .completed = metal_completed,
    .wait = metal_wait,
    .take_failure = metal_take_failure,
    .graph_launch = metal_graph_launch,
    .graph_time = metal_graph_time,
};

/* macOS unwires GPU memory that has been idle for about a second, and the next run pays to wire it
 * again (ggml-org/llama.cpp#10119). From macOS 15, a residency set asks it not to. */
#include "internal.h"

#if MRT_SDK_15

void metal_residency_open(metal_device *device) {
    id<MTLDevice> gpu = device->gpu;
    /* A virtual machine's GPU is of an older family, and has the method but not the feature. */
    if (![gpu respondsToSelector:@selector(newResidencySetWithDescriptor:error:)] ||
        ![gpu supportsFamily:MTLGPUFamilyApple7])
        return;
    MTLResidencySetDescriptor *descriptor = [[MTLResidencySetDescriptor alloc] init];
    if (!descriptor)
        return; /* the class is linked weakly */
    NSError *error = nil;
    id<MTLResidencySet> set = [gpu newResidencySetWithDescriptor:descriptor error:&error];
    if (!set)
        return; /* everything works without one */
    [set requestResidency];
    pthread_mutex_init(&device->residency_lock, NULL);
    device->residency = set;
}

void metal_residency_attach(metal_device *device, id<MTLCommandQueue> queue) {
    if (device->residency)
        [queue addResidencySet:device->residency];
}

void metal_residency_add(metal_device *device, id<MTLBuffer> buffer) {
    id<MTLResidencySet> set = device->residency;
    if (!set)
        return;
    /* Wired memory cannot be paged out, and the model's weights need their share of it. */
    const uint64_t budget = device->gpu.recommendedMaxWorkingSetSize / 4;
    pthread_mutex_lock(&device->residency_lock);
    if (device->resident_bytes + buffer.length <= budget) {
        device->resident_bytes += buffer.length;
        [set addAllocation:buffer];
        [set commit];
    }
    pthread_mutex_unlock(&device->residency_lock);
}

void metal_residency_remove(metal_device *device, id<MTLBuffer> buffer) {
    id<MTLResidencySet> set = device->residency;
    if (!set)
        return;
    pthread_mutex_lock(&device->residency_lock);
    if ([set containsAllocation:buffer]) {
        device->resident_bytes -= buffer.length;
        [set removeAllocation:buffer];
        [set commit];
    }
    pthread_mutex_unlock(&device->residency_lock);
}

void metal_residency_close(metal_device *device) {
    id<MTLResidencySet> set = device->residency;
    if (!set)
        return;
    [set endResidency];
    pthread_mutex_destroy(&device->residency_lock);
    device->residency = nil;
}

#else

#pragma clang diagnostic ignored "-Wunused-parameter"
void metal_residency_open(metal_device *device) {}
void metal_residency_attach(metal_device *device, id<MTLCommandQueue> queue) {}
void metal_residency_add(metal_device *device, id<MTLBuffer> buffer) {}
void metal_residency_remove(metal_device *device, id<MTLBuffer> buffer) {}
void metal_residency_close(metal_device *device) {}

#endif

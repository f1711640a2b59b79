/* macOS unwires GPU memory that has been idle for about a second, and the next run pays to wire it
 * again (ggml-org/llama.cpp#10119). From macOS 15, a residency set asks it not to. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

#if MRT_SDK_15

/* In a process that has never used the GPU, macOS does not free what has been in a residency set.
 * Any operation cures that, such as this fill (ggml-org/llama.cpp#25937). */
static void touch_gpu(metal_device *device) {
    id<MTLCommandQueue> queue = [device->gpu newCommandQueueWithMaxCommandBufferCount:1];
    id<MTLCommandBuffer> commands = [queue commandBuffer];
    id<MTLBlitCommandEncoder> pass = [commands blitCommandEncoder];
    [pass fillBuffer:device->placeholder range:NSMakeRange(0, 4) value:0];
    [pass endEncoding];
    [commands commit];
}

void metal_residency_open(metal_device *device) {
    /* One Mac's kernel panics ended without the set (ml-explore/mlx#3186). */
    const char *wanted = getenv("METALRT_RESIDENCY");
    if (wanted && !strcmp(wanted, "0"))
        return;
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
    device->residency = set;
    touch_gpu(device);
}

void metal_residency_attach(metal_device *device, id<MTLCommandQueue> queue) {
    if (device->residency)
        [queue addResidencySet:device->residency];
}

/* All of them fit, since allocation stops at the GPU's working set. */
void metal_residency_set(metal_device *device, id<MTLBuffer> buffer, bool resident) {
    id<MTLResidencySet> set = device->residency;
    pthread_mutex_lock(&device->lock);
    if (resident)
        [set addAllocation:buffer];
    else
        [set removeAllocation:buffer];
    [set commit];
    pthread_mutex_unlock(&device->lock);
}

void metal_residency_close(metal_device *device) {
    id<MTLResidencySet> set = device->residency;
    [set endResidency];
    device->residency = nil;
}

#else

#pragma clang diagnostic ignored "-Wunused-parameter"
void metal_residency_open(metal_device *device) {}
void metal_residency_attach(metal_device *device, id<MTLCommandQueue> queue) {}
void metal_residency_set(metal_device *device, id<MTLBuffer> buffer, bool resident) {}
void metal_residency_close(metal_device *device) {}

#endif

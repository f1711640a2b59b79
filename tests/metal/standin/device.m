// The device and its memory.
#include "standin.h"

#include <stdlib.h>
#include <string.h>

enum { THIS_GPU = 1, OTHER_GPU = 2, BUFFER_ALIGNMENT = 256, POISONED_BYTES = 1 << 22 };
static const uint64_t GIB = 1 << 30;

@implementation Buffer

- (id<MTLDevice>)device {
    return owner;
}

- (MTLStorageMode)storageMode {
    return mode;
}

- (NSUInteger)length {
    return size;
}

- (void *)contents {
    return RULE(mode != MTLStorageModePrivate, "a private buffer has no contents") ? memory : NULL;
}

- (void)dealloc {
    if (!borrowed)
        free(memory);
    objc_release(owner);
}

@end

@implementation Device

- (NSString *)name {
    return string_with(standin.paravirtual ? "Stand-in Paravirtual device" : "Stand-in Metal");
}

- (uint64_t)registryID {
    return registry_id;
}

- (uint64_t)recommendedMaxWorkingSetSize {
    return standin.working_set;
}

- (NSUInteger)maxBufferLength {
    return 8 * GIB;
}

- (BOOL)shouldMaximizeConcurrentCompilation {
    return YES;
}

- (void)setShouldMaximizeConcurrentCompilation:(BOOL)wanted {
    (void)wanted;
}

- (BOOL)supportsFamily:(MTLGPUFamily)family {
    return family >= MTLGPUFamilyApple1 && family < MTLGPUFamilyApple1 + standin.family;
}

- (BOOL)mayAllocate:(NSUInteger)length options:(MTLResourceOptions)options {
    return RULE(length > 0 && length <= self.maxBufferLength, "a buffer of %lu bytes", length) &&
           RULE(options == MTLResourceStorageModeShared ||
                    options == MTLResourceStorageModeManaged ||
                    options == MTLResourceStorageModePrivate,
                "unknown resource options %lu", options) &&
           !standin.fail_allocations;
}

- (Buffer *)newBufferOver:(void *)memory length:(NSUInteger)length mode:(MTLStorageMode)mode {
    Buffer *buffer = [Buffer alloc];
    buffer->owner = objc_retain(self);
    buffer->memory = memory;
    buffer->size = length;
    buffer->mode = mode;
    return buffer;
}

- (id<MTLBuffer>)newBufferWithLength:(NSUInteger)length options:(MTLResourceOptions)options {
    void *memory;
    if (![self mayAllocate:length options:options] ||
        posix_memalign(&memory, BUFFER_ALIGNMENT, length))
        return nil;
    // Metal clears a new buffer, but the C API does not promise it. These bytes are NaNs.
    memset(memory, 0xff, length < POISONED_BYTES ? length : POISONED_BYTES);
    return [self newBufferOver:memory length:length mode:(MTLStorageMode)(options >> 4)];
}

- (id<MTLBuffer>)newBufferWithBytesNoCopy:(void *)pointer
                                   length:(NSUInteger)length
                                  options:(MTLResourceOptions)options
                              deallocator:(void (^)(void *, NSUInteger))deallocator {
    if (!RULE((uintptr_t)pointer % PAGE_BYTES == 0 && length % PAGE_BYTES == 0,
              "a no-copy buffer must be whole pages") ||
        !RULE(options == MTLResourceStorageModeShared, "a no-copy buffer must be shared") ||
        !RULE(!deallocator, "deallocators are not modelled") ||
        ![self mayAllocate:length options:options])
        return nil;
    Buffer *buffer = [self newBufferOver:pointer length:length mode:MTLStorageModeShared];
    buffer->borrowed = true;
    return buffer;
}

- (id<MTLCommandQueue>)newCommandQueueWithMaxCommandBufferCount:(NSUInteger)count {
    Queue *queue = [Queue alloc];
    queue->depth = (int)count;
    return queue;
}

- (id<MTLFence>)newFence {
    return [Fence alloc];
}

- (id<MTLLibrary>)newLibraryWithSource:(NSString *)source
                               options:(MTLCompileOptions *)options
                                 error:(NSError **)error {
    return new_library(source, options, error);
}

- (id<MTLComputePipelineState>)
    newComputePipelineStateWithFunction:(id<MTLFunction>)function
                                options:(MTLPipelineOption)options
                             reflection:(MTLComputePipelineReflection **)reflection
                                  error:(NSError **)error {
    Pipeline *pipeline = new_pipeline(function, error);
    if (pipeline && options & MTLPipelineOptionArgumentInfo)
        *reflection = reflection_of(pipeline->kernel);
    return pipeline;
}

- (id<MTLResidencySet>)newResidencySetWithDescriptor:(MTLResidencySetDescriptor *)descriptor
                                               error:(NSError **)error {
    if (REQUIRE_SELECTOR() && RULE(descriptor, "a residency set needs a descriptor") &&
        RULE(standin.family >= 6, "this GPU has no residency sets"))
        return new_residency_set();
    *error = error_with("no residency sets");
    return nil;
}

@end

static Device *new_device(uint64_t registry_id) {
    Device *device = [Device alloc];
    device->registry_id = registry_id;
    return device;
}

id<MTLDevice> MTLCreateSystemDefaultDevice(void) {
    RULE(getenv("AGX_RELAX_CDM_CTXSTORE_TIMEOUT"), "the driver started with its strict watchdog");
    return standin.default_device ? new_device(THIS_GPU) : nil;
}

NSArray<id<MTLDevice>> *MTLCopyAllDevices(void) {
    Device *device = standin.listed_device ? new_device(THIS_GPU) : nil;
    NSArray *all = new_array(&device, device != nil);
    objc_release(device);
    return all;
}

// An MTLBuffer as another library would make it. The caller gives it to objc_release.
EXPORT id<MTLBuffer> standin_new_buffer(size_t length, MTLStorageMode mode, bool other_gpu) {
    Device *device = new_device(other_gpu ? OTHER_GPU : THIS_GPU);
    id<MTLBuffer> buffer = [device newBufferWithLength:length
                                               options:(MTLResourceOptions)(mode << 4)];
    objc_release(device);
    return buffer;
}

// A buffer's bytes, whatever its storage mode.
EXPORT void *standin_buffer_memory(Buffer *buffer) {
    return buffer->memory;
}
